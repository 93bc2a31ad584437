// Binary rows on Arm64, whose bitwise select makes a full adder of three instructions.
#if defined(SUREFOOT_ARM)
#include <arm_neon.h>

#include "bit_planes.h"

namespace surefoot::bits {
namespace {

struct Neon {
  using Bits = uint8x16_t;

  static Bits load(const char* from) { return vld1q_u8(reinterpret_cast<const uint8_t*>(from)); }
  static void store(char* to, Bits a) { vst1q_u8(reinterpret_cast<uint8_t*>(to), a); }
  static Bits splat(uint64_t word) { return vreinterpretq_u8_u64(vdupq_n_u64(word)); }
  static Bits both(Bits a, Bits b) { return vandq_u8(a, b); }
  static Bits differ(Bits a, Bits b) { return veorq_u8(a, b); }
  static Bits either(Bits a, Bits b) { return vorrq_u8(a, b); }
  static bool any(Bits a) { return vmaxvq_u8(a) != 0; }
  static Bits add(Bits& digit, Bits a, Bits b) {
    const Bits odd = veorq_u8(a, b), carry = vbslq_u8(odd, digit, a);
    digit = veorq_u8(digit, odd);
    return carry;
  }
  static int ones(uint64_t word) { return __builtin_popcountll(word); }
};

}  // namespace

const Kernel kNeon = make_kernel<Neon>();

}  // namespace surefoot::bits
#endif
