// Arm64 with the int8 matrix extension: Apple M2, Graviton 3 and later. One instruction multiplies
// two queries by two rows by eight codes, so rows are packed with their words in pairs.
#if defined(SUREFOOT_I8MM)
#include "neon_ops.h"

namespace surefoot {
namespace {

using Sums = Strip<NeonOps, Int8Product<NeonOps>>;

constexpr int kRowsAtOnce = 4 * NeonOps::kLanes, kMostPairs = 3;

// Two queries against four rows. Each vector holds two rows for one query, then for the other.
struct Square {
  int32x4_t low, high;

  SUREFOOT_INLINE void add(int8x16_t queries, int8x16_t low_rows, int8x16_t high_rows) {
    low = vmmlaq_s32(low, queries, low_rows);
    high = vmmlaq_s32(high, queries, high_rows);
  }
  SUREFOOT_INLINE int32x4_t first() const {
    return vcombine_s32(vget_low_s32(low), vget_low_s32(high));
  }
  SUREFOOT_INLINE int32x4_t second() const {
    return vcombine_s32(vget_high_s32(low), vget_high_s32(high));
  }
};

// Two queries against a strip.
struct Pair {
  Square a{}, b{}, c{}, d{};

  // Of the `count` listed queries, the first two, or the only one.
  template <bool kDense>
  SUREFOOT_INLINE Hit* finish(const TileJob& job, const int32_t* listed, int count, int lane,
                              Hit* hits) const {
    Sums first{a.first(), b.first(), c.first(), d.first()};
    hits = first.finish<kDense>(job, listed[0], lane, hits);
    if (count < 2) return hits;
    Sums second{a.second(), b.second(), c.second(), d.second()};
    return second.finish<kDense>(job, listed[1], lane, hits);
  }
};

SUREFOOT_INLINE const int8_t* codes_at(const uint32_t* words) {
  return reinterpret_cast<const int8_t*>(words);
}

// 2N listed queries, or one fewer, against the whole tile.
template <int N, bool kDense>
SUREFOOT_NOINLINE Hit* scan_pairs(const TileJob& job, const int32_t* listed, int count, Hit* hits) {
  const int64_t words = job.words;
  const uint32_t* q[2 * N];
  for (int i = 0; i < 2 * N; ++i) q[i] = job.queries + listed[i < count ? i : 0] * words;
  for (int lane = 0; lane < (kDense ? job.lanes : kTileRows); lane += kRowsAtOnce) {
    Pair p0, p1, p2;
    const uint32_t* x = job.rows + 2 * lane;
    for (int64_t word = 0; word < words; word += 2, x += 2 * kTileRows) {
      const auto queries = [&](int pair) {
        const int i = pair < N ? 2 * pair : 0;
        return vcombine_s8(vld1_s8(codes_at(q[i] + word)), vld1_s8(codes_at(q[i + 1] + word)));
      };
      const int8x16_t q0 = queries(0), q1 = queries(1), q2 = queries(2);
      const auto add = [&](Square& s0, Square& s1, Square& s2, const uint32_t* rows) {
        const int8x16_t low = vld1q_s8(codes_at(rows)), high = vld1q_s8(codes_at(rows + 4));
        s0.add(q0, low, high);
        if constexpr (N > 1) s1.add(q1, low, high);
        if constexpr (N > 2) s2.add(q2, low, high);
      };
      add(p0.a, p1.a, p2.a, x), add(p0.b, p1.b, p2.b, x + 8);
      add(p0.c, p1.c, p2.c, x + 16), add(p0.d, p1.d, p2.d, x + 24);
    }
    hits = p0.finish<kDense>(job, listed, count, lane, hits);
    if constexpr (N > 1) hits = p1.finish<kDense>(job, listed + 2, count - 2, lane, hits);
    if constexpr (N > 2) hits = p2.finish<kDense>(job, listed + 4, count - 4, lane, hits);
  }
  return hits;
}

template <bool kDense>
int scan_i8mm(const TileJob& job, Hit* const hits) {
  const int count = kDense ? job.count : list_queries<NeonOps>(job);
  if (!count) return 0;
  combine_factors(job, job.gain, job.error, job.addend);
  Prefetcher prefetcher(job, (count + 2 * kMostPairs - 1) / (2 * kMostPairs));
  Hit* end = hits;
  for (int first = 0; first < count; first += 2 * kMostPairs) {
    prefetcher.advance();
    const int left = count - first;
    const auto scan = left > 4   ? scan_pairs<3, kDense>
                      : left > 2 ? scan_pairs<2, kDense>
                                 : scan_pairs<1, kDense>;
    end = scan(job, job.listed + first, left, end);
  }
  return int(end - hits);
}

}  // namespace

extern const Kernel kNeonI8mm =
    make_kernel<NeonOps>("neon-i8mm", scan_i8mm<false>, scan_i8mm<true>, 1, true);

}  // namespace surefoot
#endif
