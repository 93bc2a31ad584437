// AVX-512 without VNNI: Skylake servers. vpmaddubsw makes 16-bit sums, as with AVX2.
#if defined(SUREFOOT_X86)
#include "avx512_ops.h"

namespace surefoot {
namespace {

struct Avx512 : Avx512Ops {
  static constexpr int kIntQueries = 5;
  static constexpr bool kNarrowSums = true;

  static Shorts narrow_dot4(Shorts sums, Shorts rows, Shorts query) {
    return Shorts(
        _mm512_add_epi16(__m512i(sums), _mm512_maddubs_epi16(__m512i(rows), __m512i(query))));
  }
  static Ints widen(Shorts sums) {
    return Ints(_mm512_madd_epi16(__m512i(sums), _mm512_set1_epi16(1)));
  }
  static Ints dot2(Ints sum, Ints rows, Ints query) {
    return add(sum, Ints(_mm512_madd_epi16(__m512i(rows), __m512i(query))));
  }
};

}  // namespace

extern const Kernel kAvx512 = make_kernel<Avx512>("avx512");

}  // namespace surefoot
#endif
