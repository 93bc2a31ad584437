// Each query's two highest float32 scores among a few rows. The scan's micro-kernel
// runs with the roles exchanged: a tile of queries lies in the lanes and the rows are broadcast, so
// nothing is done across lanes, or for one query alone.
#pragma once

#include "inline.h"
#include "row_math.h"

namespace surefoot {
namespace {

// Lays out the first kTileRows vectors of `dims` floats as [dimension][vector].
inline void transpose(const char* from, int64_t stride, int64_t dims, float* out) {
  int64_t j = 0;
#if defined(__GNUC__) && defined(__AVX2__)
  for (int first = 0; first < kTileRows; first += 8) {
    for (j = 0; j + 4 <= dims; j += 4) {
      const auto two = [at = from + first * stride + 4 * j, stride](int i) {
        const __m128 low = _mm_loadu_ps(reinterpret_cast<const float*>(at + i * stride));
        const __m128 high = _mm_loadu_ps(reinterpret_cast<const float*>(at + (i + 4) * stride));
        return _mm256_insertf128_ps(_mm256_castps128_ps256(low), high, 1);
      };
      const __m256 a = two(0), b = two(1), c = two(2), d = two(3);
      const __m256 ab01 = _mm256_unpacklo_ps(a, b), ab23 = _mm256_unpackhi_ps(a, b);
      const __m256 cd01 = _mm256_unpacklo_ps(c, d), cd23 = _mm256_unpackhi_ps(c, d);
      float* const to = out + j * kTileRows + first;
      _mm256_storeu_ps(to, _mm256_shuffle_ps(ab01, cd01, 0x44));
      _mm256_storeu_ps(to + kTileRows, _mm256_shuffle_ps(ab01, cd01, 0xee));
      _mm256_storeu_ps(to + 2 * kTileRows, _mm256_shuffle_ps(ab23, cd23, 0x44));
      _mm256_storeu_ps(to + 3 * kTileRows, _mm256_shuffle_ps(ab23, cd23, 0xee));
    }
  }
#endif
  for (; j < dims; ++j) {
    for (int i = 0; i < kTileRows; ++i)
      memcpy(out + j * kTileRows + i, from + i * stride + 4 * j, 4);
  }
}

// Normalizes the transposed queries, and gives each a last value of 1, which meets the rows' bias.
inline void normalize(const NearestJob& job, float* __restrict tile, float* __restrict squares) {
  float sums[kTileRows] = {};
  const float scale = job.scale;
  for (int64_t j = 0; j < job.dims; ++j, tile += kTileRows) {
    const float centre = job.centre[j];
    for (int i = 0; i < kTileRows; ++i) {
      tile[i] = (tile[i] - centre) * scale;
      sums[i] += tile[i] * tile[i];
    }
  }
  for (int i = 0; i < kTileRows; ++i) tile[i] = 1, squares[i] = sums[i];
}

// The two highest scores of one vector of queries.
template <class Isa, class Floats = typename Isa::Floats>
struct Leaders {
  Floats first = Isa::splat(-INFINITY), second = first, row = Isa::splat(0.0f);

  SUREFOOT_INLINE void add(Floats score, Floats its_row) {
    row = Isa::where_reaching(first, score, row, its_row);
    second = Isa::max(second, Isa::min(first, score));
    first = Isa::max(first, score);
  }

  SUREFOOT_INLINE void store(NearestScores& out, int lane) const {
    Isa::store(out.first + lane, first), Isa::store(out.second + lane, second);
    Isa::store(out.row + lane, row);
  }
};

// `Strips` holds the float32 products of kNearestRows broadcast vectors.
template <class Isa, class Strips>
void nearest_scores(const NearestJob& job, NearestScores& out) {
  static_assert(kNearestRows == 4);
  constexpr int kLanes = Isa::kLanes;
  transpose(job.queries, job.stride, job.dims, job.tile);
  normalize(job, job.tile, out.squares);
  const int64_t words = job.dims + 1;
  const auto* const tile = reinterpret_cast<const uint32_t*>(job.tile);
  for (int lane = 0; lane < kTileRows; lane += 4 * kLanes) {
    Leaders<Isa> a, b, c, d;
    auto number = Isa::splat(0.0f);
    const auto add = [&](const auto& strip) SUREFOOT_INLINE_LAMBDA {
      a.add(strip.a, number), b.add(strip.b, number);
      c.add(strip.c, number), d.add(strip.d, number);
      number = Isa::add(number, Isa::splat(1.0f));
    };
    for (int row = 0; row < job.count; row += kNearestRows) {
      const auto* const x = reinterpret_cast<const uint32_t*>(job.rows) + row * words;
      const uint32_t* const rows[] = {x, x + words, x + 2 * words, x + 3 * words};
      Strips sums{};
      sums.add(tile + lane, rows, 0, words);
      add(sums.s0), add(sums.s1), add(sums.s2), add(sums.s3);
    }
    a.store(out, lane), b.store(out, lane + kLanes);
    c.store(out, lane + 2 * kLanes), d.store(out, lane + 3 * kLanes);
  }
}

}  // namespace
}  // namespace surefoot
