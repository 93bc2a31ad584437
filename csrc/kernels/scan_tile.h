// The micro-kernel's shape, written once over an instruction set's vector operations.
//
// `Isa` gives the types Ints and Floats of kLanes lanes, the number of queries to scan at once
// (kIntQueries, kFloatQueries), how many whole strips fit in registers (kWholeStrips), and the
// operations used below. Rows lie in the lanes and a query's word is broadcast, so one layout
// serves one query as well as thousands.
#pragma once

#include <type_traits>

#include "../kernel.h"
#include "columns.h"
#include "inline.h"
#include "nearest_row.h"
#include "pruned_math.h"
#include "row_math.h"
#include "scattered.h"
#include "select.h"
#include "tree_keys.h"

namespace surefoot {
namespace {

template <class Isa>
struct IntScan {
  using Sum = typename Isa::Ints;
  static constexpr int kQueries = Isa::kIntQueries;
  static Sum start(int32_t value) { return Isa::splat(value); }
  static Sum load(const uint32_t* words) {
    Sum rows = Isa::load_ints(words);
    Isa::pin(rows);  // or GCC loads it again for each query
    return rows;
  }
  static Sum broadcast(const uint32_t* word) { return Isa::splat(int32_t(*word)); }
  static typename Isa::Floats raw(Sum sum) { return Isa::to_floats(sum); }
};

template <class Isa, class Sum = typename Isa::Ints>
struct Int8Product : IntScan<Isa> {
  static constexpr bool kNarrowSums = Isa::kNarrowSums;
  static Sum add(Sum sum, Sum rows, Sum query) { return Isa::dot4(sum, rows, query); }
};

template <class Isa, class Sum = typename Isa::Ints>
struct Int16Product : IntScan<Isa> {
  static constexpr bool kNarrowSums = false;
  static Sum add(Sum sum, Sum rows, Sum query) { return Isa::dot2(sum, rows, query); }
};

// A piece of an int8 product, in pairs of 16-bit sums.
template <class Isa, class Shorts = typename Isa::Shorts>
struct NarrowProduct {
  using Sum = Shorts;
  static Sum start(int32_t value) { return Sum(Isa::splat(value)); }
  static Sum load(const uint32_t* words) { return Sum(IntScan<Isa>::load(words)); }
  static Sum broadcast(const uint32_t* word) { return start(int32_t(*word)); }
  static Sum add(Sum sums, Sum rows, Sum query) { return Isa::narrow_dot4(sums, rows, query); }
};

template <class Isa>
struct FloatScan {
  using Sum = typename Isa::Floats;
  static constexpr bool kNarrowSums = false;
  static Sum start(int32_t) { return Isa::splat(0.0f); }
  static Sum load(const uint32_t* words) { return Isa::load_floats(words); }
  static Sum broadcast(const uint32_t* word) {
    float value;
    memcpy(&value, word, sizeof value);
    return Isa::splat(value);
  }
  static Sum raw(Sum sum) { return sum; }
};

template <class Isa, class Sum = typename Isa::Floats>
struct FloatProduct : FloatScan<Isa> {
  static constexpr int kQueries = Isa::kFloatQueries;
  static Sum add(Sum sum, Sum rows, Sum query) { return Isa::fma(rows, query, sum); }
};

// These two accumulate minus the distance, since a higher score is nearer. They need a spare
// register for the difference, as the int8 product does.
template <class Isa, class Sum = typename Isa::Floats>
struct Manhattan : FloatScan<Isa> {
  static constexpr int kQueries = Isa::kIntQueries;
  static Sum add(Sum sum, Sum rows, Sum query) {
    return Isa::add(sum, Isa::minus_gap(rows, query));
  }
};

template <class Isa, class Sum = typename Isa::Floats>
struct Chebyshev : FloatScan<Isa> {
  static constexpr int kQueries = Isa::kIntQueries;
  static Sum add(Sum sum, Sum rows, Sum query) {
    return Isa::min(sum, Isa::minus_gap(rows, query));
  }
};

// A bit for each of `kRows` rows, from `lane` on, that passes the query's filter.
template <class Isa, int kRows>
SUREFOOT_INLINE uint64_t passing(const TileJob& job, int query, int lane) {
  const auto named = Isa::splat(job.named[query]);
  uint64_t same = 0;
  for (int at = 0; at < kRows; at += Isa::kLanes) {
    same |= uint64_t(Isa::equal(Isa::load_ints(job.groups + lane + at), named)) << at;
  }
  return job.inside ? same : same ^ (~uint64_t(0) >> (64 - kRows));
}

// One query's sums over a strip of four vectors of rows. The members have names, and the strips
// below too, because GCC 12 keeps an array of accumulators on the stack.
template <class Isa, class Scan>
struct Strip {
  using Sum = typename Scan::Sum;
  Sum a, b, c, d;

  SUREFOOT_INLINE void start(int32_t value) { a = b = c = d = Scan::start(value); }

  // kFront and kBack choose the first two vectors, and the last two.
  template <bool kFront, bool kBack>
  SUREFOOT_INLINE void load(const uint32_t* x) {
    if constexpr (kFront) a = Scan::load(x), b = Scan::load(x + Isa::kLanes);
    if constexpr (kBack) c = Scan::load(x + 2 * Isa::kLanes), d = Scan::load(x + 3 * Isa::kLanes);
  }

  template <bool kFront, bool kBack>
  SUREFOOT_INLINE void add(const Strip& rows, const uint32_t* word) {
    const Sum query = Scan::broadcast(word);
    if constexpr (kFront) a = Scan::add(a, rows.a, query), b = Scan::add(b, rows.b, query);
    if constexpr (kBack) c = Scan::add(c, rows.c, query), d = Scan::add(d, rows.d, query);
  }

  template <class Narrow>
  SUREFOOT_INLINE void add_widened(Narrow& piece) {
    Isa::pin(piece.a), Isa::pin(piece.b), Isa::pin(piece.c), Isa::pin(piece.d);
    a = Isa::add(a, Isa::widen(piece.a)), b = Isa::add(b, Isa::widen(piece.b));
    c = Isa::add(c, Isa::widen(piece.c)), d = Isa::add(d, Isa::widen(piece.d));
  }

  template <bool kDense>
  SUREFOOT_INLINE Hit* finish(const TileJob& job, int query, int lane, Hit* hits) {
    Isa::pin(a), Isa::pin(b), Isa::pin(c), Isa::pin(d);
    if constexpr (kDense) return store_all(job, query, lane), hits;
    return promising(job, query, best()) ? emit_all(job, query, lane, hits) : hits;
  }

  using Bounds = Strip<Isa, FloatScan<Isa>>;

  SUREFOOT_INLINE Bounds upper_bounds(const TileJob& job, int query, int lane) const {
    const auto gain = Isa::splat(job.gain[query]), error = Isa::splat(job.error[query]);
    const auto of = [&](Sum sum, int vector) {
      const auto bias = Isa::load_floats(job.bias + lane + vector * Isa::kLanes);
      return Isa::fma(Scan::raw(sum), gain, Isa::add(bias, error));
    };
    return {of(a, 0), of(b, 1), of(c, 2), of(d, 3)};
  }

  SUREFOOT_INLINE void store(float* out) const {
    Isa::store(out, a), Isa::store(out + Isa::kLanes, b);
    Isa::store(out + 2 * Isa::kLanes, c), Isa::store(out + 3 * Isa::kLanes, d);
  }

  SUREFOOT_INLINE void store_all(const TileJob& job, int query, int lane) const {
    const Bounds bounds = upper_bounds(job, query, lane);
    const size_t at = size_t(query * job.stride + lane);
    float* const maxima = job.maxima + at / 4;
    bounds.store(job.upper_bounds + at);
    Isa::store(maxima, bounds.best());
  }

  SUREFOOT_INLINE Sum best() const { return Isa::max(Isa::max(a, b), Isa::max(c, d)); }

  // Nearly every strip fails this test, which takes the tile's highest bias for all its rows.
  static SUREFOOT_INLINE bool promising(const TileJob& job, int query, Sum best) {
    const auto top =
        Isa::fma(Scan::raw(best), Isa::splat(job.gain[query]), Isa::splat(job.addend[query]));
    return Isa::reaching(top, Isa::splat(job.threshold[query]));
  }

  SUREFOOT_INLINE Hit* emit_all(const TileJob& job, int query, int lane, Hit* hits) const {
    constexpr int kLanes = Isa::kLanes;
    const Bounds bounds = upper_bounds(job, query, lane);
    const auto threshold = Isa::splat(job.threshold[query]);
    const auto reaching = [&](auto some, int vector) {
      return uint64_t(Isa::reaching(some, threshold)) << vector * kLanes;
    };
    uint64_t mask = reaching(bounds.a, 0) | reaching(bounds.b, 1) | reaching(bounds.c, 2) |
                    reaching(bounds.d, 3);
    float values[4 * kLanes];
    bounds.store(values);
    if (job.groups) mask &= passing<Isa, 4 * kLanes>(job, query, lane);
    for (; mask; mask &= mask - 1) {
      const int l = lowest_bit(mask);
      *hits++ = {query, lane + l, values[l]};
    }
    return hits;
  }
};

// The strips of N listed queries.
template <class Isa, class Scan, int N, bool kAhead = false>
struct Strips {
  Strip<Isa, Scan> s0, s1, s2, s3, s4, s5;
  int64_t ahead;  // with kAhead, the words that lie so far on are prefetched

  SUREFOOT_INLINE void start(const int32_t* const* values, int64_t piece) {
    s0.start(values[0][piece]);
    if constexpr (N > 1) s1.start(values[1][piece]);
    if constexpr (N > 2) s2.start(values[2][piece]);
    if constexpr (N > 3) s3.start(values[3][piece]);
    if constexpr (N > 4) s4.start(values[4][piece]);
    if constexpr (N > 5) s5.start(values[5][piece]);
  }

  // The words from `word` to `end`, at least one, of the strip whose rows begin at `x`. Where
  // registers are few, half a strip for many queries reads fewer rows than all of it for two. The
  // second half is then left out unless it has rows, as `both_halves` says.
  SUREFOOT_INLINE void add(const uint32_t* x, const uint32_t* const* q, int64_t word, int64_t end,
                           bool both_halves = true) {
    if constexpr (N > Isa::kWholeStrips) {
      add<true, false>(x, q, word, end);
      if (both_halves) add<false, true>(x, q, word, end);
    } else {
      add<true, true>(x, q, word, end);
    }
  }

  template <bool kFront, bool kBack>
  SUREFOOT_INLINE void add(const uint32_t* x, const uint32_t* const* q, int64_t word, int64_t end) {
    x += word * kTileRows;
    do {
      Strip<Isa, Scan> rows;
      rows.template load<kFront, kBack>(x);
      constexpr int kFrom = kFront ? 0 : 2 * Isa::kLanes, kTo = (kBack ? 4 : 2) * Isa::kLanes;
      for (int at = kFrom; kAhead && at < kTo; at += kLineWords) SUREFOOT_PREFETCH(x + ahead + at);
      s0.template add<kFront, kBack>(rows, q[0] + word);
      if constexpr (N > 1) s1.template add<kFront, kBack>(rows, q[1] + word);
      if constexpr (N > 2) s2.template add<kFront, kBack>(rows, q[2] + word);
      if constexpr (N > 3) s3.template add<kFront, kBack>(rows, q[3] + word);
      if constexpr (N > 4) s4.template add<kFront, kBack>(rows, q[4] + word);
      if constexpr (N > 5) s5.template add<kFront, kBack>(rows, q[5] + word);
      x += kTileRows;
    } while (++word != end);
  }

  template <class Narrow>
  SUREFOOT_INLINE void add_widened(Narrow& piece) {
    s0.add_widened(piece.s0);
    if constexpr (N > 1) s1.add_widened(piece.s1);
    if constexpr (N > 2) s2.add_widened(piece.s2);
    if constexpr (N > 3) s3.add_widened(piece.s3);
    if constexpr (N > 4) s4.add_widened(piece.s4);
    if constexpr (N > 5) s5.add_widened(piece.s5);
  }

  template <bool kDense>
  SUREFOOT_INLINE Hit* finish(const TileJob& job, const int32_t* listed, int lane, Hit* hits) {
    hits = s0.template finish<kDense>(job, listed[0], lane, hits);
    if constexpr (N > 1) hits = s1.template finish<kDense>(job, listed[1], lane, hits);
    if constexpr (N > 2) hits = s2.template finish<kDense>(job, listed[2], lane, hits);
    if constexpr (N > 3) hits = s3.template finish<kDense>(job, listed[3], lane, hits);
    if constexpr (N > 4) hits = s4.template finish<kDense>(job, listed[4], lane, hits);
    if constexpr (N > 5) hits = s5.template finish<kDense>(job, listed[5], lane, hits);
    return hits;
  }
};

// N listed queries against the whole tile.
template <class Isa, class Scan, int N, bool kDense = false, bool kAhead = false>
SUREFOOT_NOINLINE Hit* scan_queries(const TileJob& job, const int32_t* listed, Hit* hits) {
  const int64_t words = job.words;
  const int64_t pieces = Scan::kNarrowSums ? uint64_t(words - 1) / kNarrowWords + 1 : 1;
  const uint32_t* q[N];
  const int32_t* starts[N];
  for (int i = 0; i < N; ++i) {
    q[i] = job.queries + listed[i] * words;
    starts[i] = job.start + listed[i] * pieces;
  }
  for (int lane = 0; lane < (kDense ? job.lanes : kTileRows); lane += 4 * Isa::kLanes) {
    Strips<Isa, Scan, N, kAhead> sums{};
    if constexpr (kAhead) sums.ahead = job.next_rows - job.rows;
    const bool both_halves = !kDense || job.lanes > lane + 2 * Isa::kLanes;
    if constexpr (Scan::kNarrowSums) {
      int64_t piece = 0;
      do {
        const int64_t first = piece * kNarrowWords;
        Strips<Isa, NarrowProduct<Isa>, N, kAhead> narrow;
        narrow.ahead = sums.ahead;
        narrow.start(starts, piece);
        const int64_t end = ++piece < pieces ? first + kNarrowWords : words;
        narrow.add(job.rows + lane, q, first, end, both_halves);
        sums.add_widened(narrow);
      } while (piece < pieces);
    } else {
      sums.start(starts, 0);
      sums.add(job.rows + lane, q, 0, words, both_halves);
    }
    hits = sums.template finish<kDense>(job, listed, lane, hits);
  }
  return hits;
}

// As many of `count` listed queries as fit in registers.
template <class Isa, class Scan, bool kAhead, int N = Scan::kQueries>
SUREFOOT_INLINE Hit* scan_some(const TileJob& job, const int32_t* listed, int count, Hit* hits) {
  if constexpr (N > 1) {
    if (count < N) return scan_some<Isa, Scan, kAhead, N - 1>(job, listed, count, hits);
  }
  return scan_queries<Isa, Scan, N, false, kAhead>(job, listed, hits);
}

// Whether a row of the tile's length could reach the query's threshold, were they parallel. Where
// lengths vary more than neighbours' distances do, as in photo patches, most tiles fail.
SUREFOOT_INLINE bool in_reach(const TileJob& job, int query) {
  return job.length[query] * job.tile.length + job.tile.max_bias >= job.threshold[query];
}

inline int count_in_reach(const TileJob& job) {
  int count = 0;
  for (int query = 0; query < job.count; ++query) count += in_reach(job, query);
  return count;
}

inline bool is_one_group(const int32_t* groups) {
  for (int lane = 1; lane < kTileRows; ++lane) {
    if (groups[lane] != groups[0]) return false;
  }
  return true;
}

// Fills `job.listed` with the queries that may have a hit in this tile, and returns how many.
template <class Isa>
int list_queries(const TileJob& job) {
  int32_t* const listed = job.listed;
  const int queries = job.count;
  int count = 0;
  // Of two groups, one is outside any query's.
  if (job.groups && (job.inside || is_one_group(job.groups))) {
    for (int query = 0; query < queries; ++query) {
      listed[count] = query;
      count += int(in_reach(job, query)) & (passing<Isa, kTileRows>(job, query, 0) != 0);
    }
    return count;
  }
  if (count_in_reach(job) == queries) {  // as is usual, and this way is vectorised
    for (int query = 0; query < queries; ++query) listed[query] = query;
    return queries;
  }
  for (int query = 0; query < queries; ++query) {
    listed[count] = query;
    count += in_reach(job, query);
  }
  return count;
}

inline void combine_factors(const TileJob& job, float* __restrict gain, float* __restrict error,
                            float* __restrict addend) {
  const Tile tile = job.tile;
  const int count = job.count;
  for (int i = 0; i < count; ++i) {
    gain[i] = job.step[i] * tile.step;
    error[i] = job.length[i] * tile.residual + job.residual[i] * tile.length;
    addend[i] = error[i] + tile.max_bias;
  }
}

// Spreads the next tile's prefetches over `rounds` calls, so that they never stall the products.
class Prefetcher {
 public:
  Prefetcher(const TileJob& job, int rounds)
      : next_(job.next_rows),
        end_(job.next_rows + job.words * kTileRows),
        lines_((job.words * kTileRows / kLineWords + rounds - 1) / rounds) {}

  void advance() {
    for (int64_t i = 0; i < lines_ && next_ < end_; ++i, next_ += kLineWords) {
      SUREFOOT_PREFETCH(next_);
    }
  }

 private:
  const uint32_t *next_, *end_;
  int64_t lines_;
};

// For so few queries a Prefetcher's bursts are too long, and the processor drops most of them. The
// first queries then prefetch a line of the next tile with each that they read. That is 1.4 times
// as fast for 8 queries on 200,000 x 384, on a Zen 5. The rarer scans do without, which saves a
// quarter of the time to compile.
constexpr int kMostWithReads = 64;

template <class Isa, class Scan>
int scan_listed(const TileJob& job, int count, Hit* const hits) {
  if (!count) return 0;
  combine_factors(job, job.gain, job.error, job.addend);
  Prefetcher prefetcher(job, (count + Scan::kQueries - 1) / Scan::kQueries);
  constexpr bool kInt8 = std::is_same_v<Scan, Int8Product<Isa>>;
  const bool with_reads = kInt8 && count <= kMostWithReads;
  Hit* end = hits;
  for (int first = 0; first < count; first += Scan::kQueries) {
    if (with_reads && !first) {
      end = scan_some<Isa, Scan, kInt8>(job, job.listed, count, end);
      continue;
    }
    if (!with_reads) prefetcher.advance();
    end = scan_some<Isa, Scan, false>(job, job.listed + first, count - first, end);
  }
  return int(end - hits);
}

template <class Isa, class Scan>
int scan_tile(const TileJob& job, Hit* hits) {
  return scan_listed<Isa, Scan>(job, list_queries<Isa>(job), hits);
}

// Blocks are nearly always full, so the queries that are left over go two and one at a time.
template <class Isa, class Scan>
int scan_dense(const TileJob& job, Hit*) {
  constexpr int N = Scan::kQueries;
  combine_factors(job, job.gain, job.error, job.addend);
  const int32_t *at = job.listed, *end = at + job.count;
  Prefetcher prefetcher(job, job.count / N + 1);
  for (; end - at >= N; at += N) {
    if (job.next_rows != job.rows) prefetcher.advance();
    scan_queries<Isa, Scan, N, true>(job, at, nullptr);
  }
  for (; end - at >= 2; at += 2) scan_queries<Isa, Scan, 2, true>(job, at, nullptr);
  if (at < end) scan_queries<Isa, Scan, 1, true>(job, at, nullptr);
  return 0;
}

template <class Isa>
constexpr Kernel make_kernel(const char* name, ScanTile int8 = scan_tile<Isa, Int8Product<Isa>>,
                             ScanTile dense_int8 = scan_dense<Isa, Int8Product<Isa>>,
                             int deepest = 1, bool paired = false) {
  ScanTile int16 = nullptr, dense_int16 = nullptr;
  if constexpr (Isa::kInt16) {
    int16 = scan_tile<Isa, Int16Product<Isa>>;
    dense_int16 = scan_dense<Isa, Int16Product<Isa>>;
  }
  return {name,
          {Isa::kNarrowSums, Isa::kRowOffset, deepest, paired},
          {int8, int16, scan_tile<Isa, FloatProduct<Isa>>, scan_tile<Isa, Manhattan<Isa>>,
           scan_tile<Isa, Chebyshev<Isa>>},
          {dense_int8, dense_int16, scan_dense<Isa, FloatProduct<Isa>>,
           scan_dense<Isa, Manhattan<Isa>>, scan_dense<Isa, Chebyshev<Isa>>},
          top_two<Isa>,
          collect<Isa>,
          cut<Isa>,
          nearest_scores<Isa, Strips<Isa, FloatProduct<Isa>, kNearestRows>>,
          paired_keys<double>,
          paired_keys<float>,
          load,
          keys,
          scattered_keys<double>,
          column_keys,
          lowest_keys,
          scattered_keys<float>,
          sparse_keys,
          centre,
          narrow_length,
          pair_peak,
          round_int8,
          round_int16,
          round_float,
          add_digits,
          {tree_keys, ranks, panel_sums, {whole_products<int8_t>, whole_products<int16_t>}}};
}

}  // namespace
}  // namespace surefoot
