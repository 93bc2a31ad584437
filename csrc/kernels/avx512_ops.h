// The 512-bit operations that the AVX-512 kernels share.
#pragma once

#include <immintrin.h>

#include "scan_tile.h"

namespace surefoot {
namespace {

struct Avx512Ops {
#if defined(__GNUC__)
  // Sums held as __m512i, whose lanes are 64 bits wide, are copied and spilled by GCC 12.
  typedef int32_t Ints __attribute__((vector_size(64)));
  typedef int16_t Shorts __attribute__((vector_size(64)));
#else
  using Ints = __m512i;
  using Shorts = __m512i;
#endif
  using Floats = __m512;
  static constexpr int kLanes = 16, kFloatQueries = 6, kWholeStrips = 6, kRowOffset = 128;
  static constexpr bool kInt16 = true;

  template <class Vector>
  static void pin(Vector& vector) {
    SUREFOOT_PIN(vector);
  }
  static Ints splat(int32_t value) { return Ints(_mm512_set1_epi32(value)); }
  static Floats splat(float value) { return _mm512_set1_ps(value); }
  static Ints load_ints(const void* from) { return Ints(_mm512_loadu_si512(from)); }
  static Floats load_floats(const void* from) { return _mm512_loadu_ps(from); }
  static Floats to_floats(Ints a) { return _mm512_cvtepi32_ps(__m512i(a)); }
  static Ints max(Ints a, Ints b) { return Ints(_mm512_max_epi32(__m512i(a), __m512i(b))); }
  static Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
  static Floats min(Floats a, Floats b) { return _mm512_min_ps(a, b); }
  static Ints add(Ints a, Ints b) { return Ints(_mm512_add_epi32(__m512i(a), __m512i(b))); }
  static Floats add(Floats a, Floats b) { return _mm512_add_ps(a, b); }
  static Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
  static Floats minus_gap(Floats a, Floats b) {
    return _mm512_or_ps(_mm512_sub_ps(a, b), splat(-0.0f));
  }
  static void store(float* to, Floats a) { _mm512_storeu_ps(to, a); }
  static float highest(Floats a) { return _mm512_reduce_max_ps(a); }
  static Floats where_reaching(Floats a, Floats b, Floats then, Floats otherwise) {
    return _mm512_mask_blend_ps(_mm512_cmp_ps_mask(a, b, _CMP_GE_OQ), otherwise, then);
  }
  static unsigned equal(Ints a, Ints b) { return _mm512_cmpeq_epi32_mask(__m512i(a), __m512i(b)); }
  static unsigned reaching(Floats a, Floats b) { return _mm512_cmp_ps_mask(a, b, _CMP_GE_OQ); }
};

// MSVC allows any instruction in any file, and has no macro for this one.
#if defined(__AVX512VNNI__) || (defined(_MSC_VER) && !defined(__clang__))
struct Avx512VnniOps : Avx512Ops {
  static constexpr int kIntQueries = 6;
  static constexpr bool kNarrowSums = false;

  static Ints dot4(Ints sum, Ints rows, Ints query) {
    return Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(rows), __m512i(query)));
  }
  static Ints dot2(Ints sum, Ints rows, Ints query) {
    return Ints(_mm512_dpwssd_epi32(__m512i(sum), __m512i(rows), __m512i(query)));
  }
};
#endif

}  // namespace
}  // namespace surefoot
