// What each compiler calls a few things that the kernels need.
#pragma once

#include <stdint.h>

#if defined(__GNUC__)
#define SUREFOOT_INLINE inline __attribute__((always_inline))
#define SUREFOOT_INLINE_LAMBDA __attribute__((always_inline))
#define SUREFOOT_NOINLINE __attribute__((noinline))
#define SUREFOOT_PREFETCH(address) __builtin_prefetch(address, 0, 2)
// For x86 vectors. Stops GCC from carrying a sum in two types, with a copy on each step.
#define SUREFOOT_PIN(vector) asm("" : "+v"(vector))
#else
#define SUREFOOT_INLINE __forceinline
#define SUREFOOT_INLINE_LAMBDA
#define SUREFOOT_NOINLINE __declspec(noinline)
#define SUREFOOT_PREFETCH(address)
#define SUREFOOT_PIN(vector)
#endif

namespace surefoot {
namespace {

SUREFOOT_INLINE int lowest_bit(uint64_t mask) {
#if defined(__GNUC__)
  return __builtin_ctzll(mask);
#else
  int bit = 0;
  while (!(mask >> bit & 1)) ++bit;
  return bit;
#endif
}

}  // namespace
}  // namespace surefoot
