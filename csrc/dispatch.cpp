#include "dispatch.h"

#if defined(SUREFOOT_X86) && defined(_MSC_VER)
#include <intrin.h>
#elif defined(SUREFOOT_X86)
#include <cpuid.h>
#endif
#if defined(__linux__)
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>

#include <cstdio>
#endif

namespace surefoot {

extern const Kernel kPortable, kAvx2, kAvx512, kAvx512Vnni, kAmx, kNeonDot, kNeonI8mm;

namespace {

#if defined(SUREFOOT_X86)
struct Cpuid {
  unsigned a = 0, b = 0, c = 0, d = 0;

  explicit Cpuid(unsigned leaf) {
#if defined(_MSC_VER)
    int r[4];
    __cpuid(r, 0);
    if (unsigned(r[0]) < leaf) return;
    __cpuidex(r, int(leaf), 0);
    a = r[0], b = r[1], c = r[2], d = r[3];
#else
    __get_cpuid_count(leaf, 0, &a, &b, &c, &d);
#endif
  }
};

// The register sets that the operating system saves on a switch of threads.
unsigned saved_state() {
#if defined(_MSC_VER) && !defined(__clang__)
  return unsigned(_xgetbv(0));
#else
  unsigned low, high;
  asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
#endif
}

bool has(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

#if defined(__APPLE__)
// macOS turns the AVX-512 state on at a thread's first use of it, so XCR0 does not show it yet.
// Before macOS 12.2 (Darwin 21.3), a signal could corrupt the mask registers, which pick the hits.
bool saves_avx512_state() {
  int supported = 0, major = 0, minor = 0;
  char release[64] = {};
  size_t flag_size = sizeof supported, release_size = sizeof release - 1;
  return sysctlbyname("hw.optional.avx512f", &supported, &flag_size, nullptr, 0) == 0 &&
         supported && sysctlbyname("kern.osrelease", release, &release_size, nullptr, 0) == 0 &&
         std::sscanf(release, "%d.%d", &major, &minor) == 2 &&
         (major > 21 || (major == 21 && minor >= 3));
}
#else
bool saves_avx512_state() {
  constexpr unsigned kZmmState = 0xe0;
  return has(saved_state(), kZmmState);
}
#endif

void add_vector_kernels(std::vector<const Kernel*>& kernels) {
  constexpr unsigned kFma = 1u << 12, kXgetbv = 1u << 27, kAvx2Bit = 1u << 5, kVnni = 1u << 11;
  constexpr unsigned kAvx512FDqBwVl = 1u << 16 | 1u << 17 | 1u << 30 | 1u << 31;
  constexpr unsigned kYmmState = 0x6;
  const Cpuid basic(1), extended(7);
  if (!has(basic.c, kFma | kXgetbv) || !has(extended.b, kAvx2Bit)) return;
  const unsigned state = saved_state();
  if (!has(state, kYmmState)) return;
  if (has(extended.b, kAvx512FDqBwVl) && saves_avx512_state()) {
#if defined(SUREFOOT_AMX)
    // Linux hands out the tile registers only to a process that asks.
    constexpr unsigned kTileAndInt8 = 3u << 24, kTileState = 3u << 17;
    constexpr int kRequestPermission = 0x1023, kTileData = 18;
    if (has(extended.d, kTileAndInt8) && has(state, kTileState) &&
        syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0) {
      kernels.push_back(&kAmx);
    }
#endif
    if (has(extended.c, kVnni)) kernels.push_back(&kAvx512Vnni);
    kernels.push_back(&kAvx512);
  }
  kernels.push_back(&kAvx2);
}
#elif defined(SUREFOOT_ARM) && defined(__APPLE__)
void add_vector_kernels(std::vector<const Kernel*>& kernels) {
#if defined(SUREFOOT_I8MM)
  int supported = 0;
  size_t size = sizeof supported;
  if (sysctlbyname("hw.optional.arm.FEAT_I8MM", &supported, &size, nullptr, 0) == 0 && supported) {
    kernels.push_back(&kNeonI8mm);
  }
#endif
  kernels.push_back(&kNeonDot);  // every Apple silicon Mac has it
}
#elif defined(SUREFOOT_ARM) && defined(__linux__)
void add_vector_kernels(std::vector<const Kernel*>& kernels) {
  if (!(getauxval(AT_HWCAP) & HWCAP_ASIMDDP)) return;
#if defined(SUREFOOT_I8MM)
  constexpr unsigned long kI8mm = 1 << 13;  // HWCAP2_I8MM, which older C libraries lack
  if (getauxval(AT_HWCAP2) & kI8mm) kernels.push_back(&kNeonI8mm);
#endif
  kernels.push_back(&kNeonDot);
}
#else
void add_vector_kernels(std::vector<const Kernel*>&) {}
#endif

}  // namespace

const std::vector<const Kernel*>& supported_kernels() {
  static const std::vector<const Kernel*> kernels = [] {
    std::vector<const Kernel*> found;
    add_vector_kernels(found);
    found.push_back(&kPortable);
    return found;
  }();
  return kernels;
}

}  // namespace surefoot
