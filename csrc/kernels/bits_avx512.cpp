// Binary rows with AVX-512, whose three-input logic makes a full adder of two instructions.
#if defined(SUREFOOT_X86)
#include <immintrin.h>

#include "bit_planes.h"

namespace surefoot::bits {
namespace {

struct Avx512 {
  using Bits = __m512i;

  static Bits load(const char* from) { return _mm512_loadu_si512(from); }
  static void store(char* to, Bits a) { _mm512_storeu_si512(to, a); }
  static Bits splat(uint64_t word) { return _mm512_set1_epi64(int64_t(word)); }
  static Bits both(Bits a, Bits b) { return _mm512_and_si512(a, b); }
  static Bits differ(Bits a, Bits b) { return _mm512_xor_si512(a, b); }
  static Bits either(Bits a, Bits b) { return _mm512_or_si512(a, b); }
  static bool any(Bits a) { return _mm512_test_epi64_mask(a, a) != 0; }
  // The carry comes from the new digit, so that no operand has to be copied first.
  static Bits add(Bits& digit, Bits a, Bits b) {
    constexpr int kParity = 0x96, kCarry = 0xd4;  // a == b ? a : !digit
    digit = _mm512_ternarylogic_epi64(digit, a, b, kParity);
    return _mm512_ternarylogic_epi64(a, b, digit, kCarry);
  }
  static int64_t ones(uint64_t word) { return int64_t(_mm_popcnt_u64(word)); }
};

}  // namespace

const Kernel kAvx512 = make_kernel<Avx512>();

}  // namespace surefoot::bits
#endif
