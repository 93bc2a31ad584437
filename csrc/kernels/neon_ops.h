// The operations that the NEON kernels share.
#pragma once

#include <arm_neon.h>

#include "scan_tile.h"

namespace surefoot {
namespace {

struct NeonOps {
  using Ints = int32x4_t;
  using Floats = float32x4_t;
  static constexpr int kLanes = 4, kIntQueries = 5, kFloatQueries = 5, kWholeStrips = 5;
  static constexpr int kRowOffset = 0;
  static constexpr bool kNarrowSums = false, kInt16 = false;

  template <class Vector>
  static void pin(Vector&) {}
  static Ints splat(int32_t value) { return vdupq_n_s32(value); }
  static Floats splat(float value) { return vdupq_n_f32(value); }
  static Ints load_ints(const void* from) { return vld1q_s32(static_cast<const int32_t*>(from)); }
  static Floats load_floats(const void* from) { return vld1q_f32(static_cast<const float*>(from)); }
  static Floats to_floats(Ints a) { return vcvtq_f32_s32(a); }
  static Ints max(Ints a, Ints b) { return vmaxq_s32(a, b); }
  static Floats max(Floats a, Floats b) { return vmaxq_f32(a, b); }
  static Floats min(Floats a, Floats b) { return vminq_f32(a, b); }
  static Floats add(Floats a, Floats b) { return vaddq_f32(a, b); }
  static Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
  static Floats minus_gap(Floats a, Floats b) { return vnegq_f32(vabdq_f32(a, b)); }
  static Ints dot4(Ints sum, Ints rows, Ints query) {
    return vdotq_s32(sum, vreinterpretq_s8_s32(rows), vreinterpretq_s8_s32(query));
  }
  static void store(float* to, Floats a) { vst1q_f32(to, a); }
  static float highest(Floats a) { return vmaxvq_f32(a); }
  static Floats where_reaching(Floats a, Floats b, Floats then, Floats otherwise) {
    return vbslq_f32(vcgeq_f32(a, b), then, otherwise);
  }
  static unsigned bits(uint32x4_t lanes) {
    static constexpr uint32_t kBits[] = {1, 2, 4, 8};
    return vaddvq_u32(vandq_u32(lanes, vld1q_u32(kBits)));
  }
  static unsigned equal(Ints a, Ints b) { return bits(vceqq_s32(a, b)); }
  static unsigned reaching(Floats a, Floats b) { return bits(vcgeq_f32(a, b)); }
};

}  // namespace
}  // namespace surefoot
