// AVX2 with FMA. vpmaddubsw saturates its pair sums at 16 bits, so queries keep to 7 bits:
// 2 * 255 * 64 < 2^15.
#include "avx2_ops.h"

namespace surefoot {
namespace {

struct Avx2 : Avx2Ops {
  static constexpr int kQueryLimit = 63;

  static Ints dot4(Ints sum, Ints rows, Ints query) {
    const __m256i pairs = _mm256_maddubs_epi16(__m256i(rows), __m256i(query));
    return Ints(_mm256_add_epi32(__m256i(sum), _mm256_madd_epi16(pairs, _mm256_set1_epi16(1))));
  }
};

}  // namespace

extern const Kernel kAvx2 = make_kernel<Avx2>("avx2");

}  // namespace surefoot
