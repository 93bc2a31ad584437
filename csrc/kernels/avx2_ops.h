// The 256-bit operations that the AVX2 kernels share.
#pragma once

#include <immintrin.h>

#include "scan_tile.h"

namespace surefoot {
namespace {

struct Avx2Ops {
#if defined(__GNUC__)
  // Sums held as __m256i, whose lanes are 64 bits wide, are copied and spilled by GCC 12.
  typedef int32_t Ints __attribute__((vector_size(32)));
  typedef int16_t Shorts __attribute__((vector_size(32)));
#else
  using Ints = __m256i;
  using Shorts = __m256i;
#endif
  using Floats = __m256;
  static constexpr int kLanes = 8, kIntQueries = 5, kFloatQueries = 6, kWholeStrips = 2;
  static constexpr int kRowOffset = 128;
  static constexpr bool kInt16 = true;

  template <class Vector>
  static void pin(Vector& vector) {
    SUREFOOT_PIN(vector);
  }
  static Ints splat(int32_t value) { return Ints(_mm256_set1_epi32(value)); }
  static Floats splat(float value) { return _mm256_set1_ps(value); }
  static Ints load_ints(const void* from) {
    return Ints(_mm256_loadu_si256(static_cast<const __m256i*>(from)));
  }
  static Floats load_floats(const void* from) {
    return _mm256_loadu_ps(static_cast<const float*>(from));
  }
  static Floats to_floats(Ints a) { return _mm256_cvtepi32_ps(__m256i(a)); }
  static Ints max(Ints a, Ints b) { return Ints(_mm256_max_epi32(__m256i(a), __m256i(b))); }
  static Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
  static Floats min(Floats a, Floats b) { return _mm256_min_ps(a, b); }
  static Ints add(Ints a, Ints b) { return Ints(_mm256_add_epi32(__m256i(a), __m256i(b))); }
  static Floats add(Floats a, Floats b) { return _mm256_add_ps(a, b); }
  static Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
  static Floats minus_gap(Floats a, Floats b) {
    return _mm256_or_ps(_mm256_sub_ps(a, b), splat(-0.0f));
  }
  static void store(float* to, Floats a) { _mm256_storeu_ps(to, a); }
  static float highest(Floats a) {
    __m128 top = _mm_max_ps(_mm256_castps256_ps128(a), _mm256_extractf128_ps(a, 1));
    top = _mm_max_ps(top, _mm_movehl_ps(top, top));
    return _mm_cvtss_f32(_mm_max_ss(top, _mm_movehdup_ps(top)));
  }
  static Floats where_reaching(Floats a, Floats b, Floats then, Floats otherwise) {
    return _mm256_blendv_ps(otherwise, then, _mm256_cmp_ps(a, b, _CMP_GE_OQ));
  }
  static unsigned equal(Ints a, Ints b) {
    const __m256i same = _mm256_cmpeq_epi32(__m256i(a), __m256i(b));
    return unsigned(_mm256_movemask_ps(_mm256_castsi256_ps(same)));
  }
  static unsigned reaching(Floats a, Floats b) {
    return unsigned(_mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_GE_OQ)));
  }
};

}  // namespace
}  // namespace surefoot
