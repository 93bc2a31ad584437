// Binary rows with AVX2. Every processor that has it has POPCNT.
#if defined(SUREFOOT_X86)
#include <immintrin.h>

#include "bit_planes.h"

namespace surefoot::bits {
namespace {

struct Avx2 {
  using Bits = __m256i;

  static Bits load(const char* from) {
    return _mm256_loadu_si256(reinterpret_cast<const Bits*>(from));
  }
  static void store(char* to, Bits a) { _mm256_storeu_si256(reinterpret_cast<Bits*>(to), a); }
  static Bits splat(uint64_t word) { return _mm256_set1_epi64x(int64_t(word)); }
  static Bits both(Bits a, Bits b) { return _mm256_and_si256(a, b); }
  static Bits differ(Bits a, Bits b) { return _mm256_xor_si256(a, b); }
  static Bits either(Bits a, Bits b) { return _mm256_or_si256(a, b); }
  static bool any(Bits a) { return !_mm256_testz_si256(a, a); }
  static Bits add(Bits& digit, Bits a, Bits b) { return full_adder<Avx2>(digit, a, b); }
  static int64_t ones(uint64_t word) { return int64_t(_mm_popcnt_u64(word)); }
};

}  // namespace

const Kernel kAvx2 = make_kernel<Avx2>();

}  // namespace surefoot::bits
#endif
