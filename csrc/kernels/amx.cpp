// Intel AMX, since Sapphire Rapids: one instruction multiplies 16 queries by 16 rows by 64 codes.
// The packed layout [word][row] is already the one that AMX wants of its second operand.
#include "avx512_ops.h"

namespace surefoot {
namespace {

using Vnni = Int8Product<Avx512VnniOps>;

constexpr int kSide = 16;  // queries, rows, and at most words, in a tile register
constexpr int kBlock = 2 * kSide;

// Registers 0-3 hold the sums of 32 queries by 32 rows, 4 and 5 the queries, 6 and 7 the rows.
struct alignas(64) TileShapes {
  uint8_t palette = 1, start_row = 0, reserved[14] = {};
  uint16_t bytes[16] = {};
  uint8_t rows[16] = {};

  explicit TileShapes(int depth) {
    for (int i = 0; i < 8; ++i) bytes[i] = 4 * kSide, rows[i] = kSide;
    bytes[4] = bytes[5] = uint16_t(4 * depth);
    rows[6] = rows[7] = uint8_t(depth);
  }
};

// Loading the shapes takes about as long as a small tile's products, so it is done only on change.
void shape_registers(int depth) {
  const TileShapes wanted(depth);
  TileShapes present(0);
  asm volatile("sttilecfg %0" : "=m"(present));
  if (memcmp(&wanted, &present, sizeof wanted)) asm volatile("ldtilecfg %0" ::"m"(wanted));
}

// Up to 32 queries, as two sets of 16. A set that would pass the last query steps back instead.
struct Block {
  int from, to, low, high;

  Block(int first, int count)
      : from(first),
        to(first + kBlock < count ? first + kBlock : count),
        low(first + kSide < count ? first : count - kSide),
        high(to - kSide) {}

  int slot(int query) const { return query < low + kSide ? query - low : kSide + query - high; }
};

using Sums = int32_t[kBlock][kTileRows];

template <bool Both>
SUREFOOT_INLINE void multiply(const TileJob& job, const Block& block, int lane, int depth) {
  constexpr int64_t kRowStride = kTileRows * sizeof(uint32_t);
  const int64_t words = job.words, query_stride = words * sizeof(uint32_t);
  const uint32_t *low = job.queries + block.low * words, *high = job.queries + block.high * words;
  const uint32_t* x = job.rows + lane;
  _tile_zero(0);
  _tile_zero(1);
  if constexpr (Both) {
    _tile_zero(2);
    _tile_zero(3);
  }
  for (int64_t word = 0; word < words; word += depth, x += depth * kTileRows) {
    _tile_loadd(4, low + word, query_stride);
    _tile_loadd(6, x, kRowStride);
    _tile_dpbsud(0, 4, 6);
    _tile_loadd(7, x + kSide, kRowStride);
    _tile_dpbsud(1, 4, 7);
    if constexpr (Both) {
      _tile_loadd(5, high + word, query_stride);
      _tile_dpbsud(2, 5, 6);
      _tile_dpbsud(3, 5, 7);
    }
  }
}

template <bool Both>
SUREFOOT_INLINE void store(Sums sums, int lane) {
  asm volatile("" ::"r"(sums) : "memory");  // GCC's tile intrinsics do not say they touch memory
  _tile_stored(0, sums[0] + lane, sizeof sums[0]);
  _tile_stored(1, sums[0] + lane + kSide, sizeof sums[0]);
  if constexpr (Both) {
    _tile_stored(2, sums[kSide] + lane, sizeof sums[0]);
    _tile_stored(3, sums[kSide] + lane + kSide, sizeof sums[0]);
  }
  asm volatile("" ::"r"(sums) : "memory");
}

// One of the block's two sets of queries.
template <bool kDense>
SUREFOOT_INLINE Hit* test(const TileJob& job, const Block& block, Sums sums, int set, Hit* hits) {
  const int from = block.from + set * kSide, to = from + kSide < block.to ? from + kSide : block.to;
  if (from >= to) return hits;
  const int32_t* row = sums[block.slot(from)];
  for (int query = from; query < to; ++query, row += kTileRows) {
    const auto part = [&](int i) { return Avx512Ops::load_ints(row + i * kSide); };
    Strip<Avx512VnniOps, Vnni> strip{part(0), part(1), part(2), part(3)};
    if (!kDense && !strip.promising(job, query, strip.best() + job.start[query])) continue;
    const int32_t start = job.start[query];
    strip = {strip.a + start, strip.b + start, strip.c + start, strip.d + start};
    if constexpr (kDense) {
      strip.store_all(job, query, 0);
    } else {
      hits = strip.emit_all(job, query, 0, hits);
    }
  }
  return hits;
}

// The vector units test one block's sums while the matrix unit works on the next.
template <bool Both, bool kDense>
SUREFOOT_INLINE Hit* advance(const TileJob& job, const Block& block, const Block* before, Sums sums,
                             Sums sums_before, int depth, Prefetcher& prefetcher, Hit* hits) {
  for (int half = 0; half < 2; ++half) {
    multiply<Both>(job, block, half * kBlock, depth);
    prefetcher.advance();
    if (before) hits = test<kDense>(job, *before, sums_before, half, hits);
    store<Both>(sums, half * kBlock);
  }
  return hits;
}

template <bool kDense>
int scan_all(const TileJob& job, Hit* const hits) {
  const int depth = int(job.words / ((job.words + kSide - 1) / kSide));
  shape_registers(depth);
  combine_factors(job, job.gain, job.error, job.addend);
  Prefetcher prefetcher(job, 2 * ((job.count + kBlock - 1) / kBlock));
  alignas(64) Sums sums[2];
  Hit* end = hits;
  Block last(0, job.count);
  int turn = 0;
  for (int first = 0; first < job.count; first += kBlock, turn ^= 1) {
    const Block block(first, job.count);
    const Block* before = first ? &last : nullptr;
    end = block.to - block.from > kSide
              ? advance<true, kDense>(job, block, before, sums[turn], sums[turn ^ 1], depth,
                                      prefetcher, end)
              : advance<false, kDense>(job, block, before, sums[turn], sums[turn ^ 1], depth,
                                       prefetcher, end);
    last = block;
  }
  for (int set = 0; set < 2; ++set) end = test<kDense>(job, last, sums[turn ^ 1], set, end);
  return int(end - hits);
}

int scan_amx(const TileJob& job, Hit* const hits) {
  // The matrix unit takes every query or none, at about three times the speed.
  const int listed = list_queries<Avx512VnniOps>(job);
  if (job.count < kSide || 3 * listed < job.count) {
    return scan_listed<Avx512VnniOps, Vnni>(job, listed, hits);
  }
  return scan_all<false>(job, hits);
}

int scan_amx_dense(const TileJob& job, Hit* hits) {
  return job.count < kSide ? scan_dense<Avx512VnniOps, Vnni>(job, hits) : scan_all<true>(job, hits);
}

}  // namespace

extern const Kernel kAmx = make_kernel<Avx512VnniOps>("amx", scan_amx, scan_amx_dense, kSide);

}  // namespace surefoot
