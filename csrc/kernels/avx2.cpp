// AVX2 with FMA. vpmaddubsw makes 16-bit sums, and widening them takes a second multiplier, so it
// is done only once for many words. See kNarrowWords.
#if defined(SUREFOOT_X86)
#include "avx2_ops.h"

namespace surefoot {
namespace {

struct Avx2 : Avx2Ops {
  static constexpr bool kNarrowSums = true;

  static Shorts narrow_dot4(Shorts sums, Shorts rows, Shorts query) {
    return Shorts(
        _mm256_add_epi16(__m256i(sums), _mm256_maddubs_epi16(__m256i(rows), __m256i(query))));
  }
  static Ints widen(Shorts sums) {
    return Ints(_mm256_madd_epi16(__m256i(sums), _mm256_set1_epi16(1)));
  }
  static Ints dot2(Ints sum, Ints rows, Ints query) {
    return add(sum, Ints(_mm256_madd_epi16(__m256i(rows), __m256i(query))));
  }
};

}  // namespace

extern const Kernel kAvx2 = make_kernel<Avx2>("avx2");

}  // namespace surefoot
#endif
