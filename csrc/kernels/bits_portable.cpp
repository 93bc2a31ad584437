// Binary rows in plain C++. Compilers keep the two words in one vector register.
#include "bit_planes.h"

namespace surefoot::bits {
namespace {

struct Portable {
  struct Bits {
    uint64_t low, high;
  };

  static Bits load(const char* from) {
    Bits bits;
    std::memcpy(&bits, from, sizeof bits);
    return bits;
  }
  static void store(char* to, Bits bits) { std::memcpy(to, &bits, sizeof bits); }
  static Bits splat(uint64_t word) { return {word, word}; }
  static Bits both(Bits a, Bits b) { return {a.low & b.low, a.high & b.high}; }
  static Bits differ(Bits a, Bits b) { return {a.low ^ b.low, a.high ^ b.high}; }
  static Bits either(Bits a, Bits b) { return {a.low | b.low, a.high | b.high}; }
  static bool any(Bits a) { return (a.low | a.high) != 0; }
  static Bits add(Bits& digit, Bits a, Bits b) { return full_adder<Portable>(digit, a, b); }
  static int ones(uint64_t word) { return count_ones(word); }
};

}  // namespace

const Kernel kPortable = make_kernel<Portable>();

}  // namespace surefoot::bits
