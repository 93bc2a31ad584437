// Intel AMX, since Sapphire Rapids: one instruction multiplies 16 queries by 16 rows by 64 codes.
// The packed layout [word][row] is already the one that AMX wants of its second operand.
#include "avx512_ops.h"

namespace surefoot {
namespace {

using Vnni = Int8Product<Avx512VnniOps>;

constexpr int kSide = 16;  // queries, rows and words in a tile register

// Registers 0-3 hold sums for 16 queries by the tile's 64 rows. Registers 4 (queries) and 5 (rows)
// take 16 words at a time, and 6 and 7 the words left over.
struct alignas(64) TileShapes {
  uint8_t palette = 1, start_row = 0, reserved[14] = {};
  uint16_t bytes[16] = {};
  uint8_t rows[16] = {};

  explicit TileShapes(int tail) {
    for (int i = 0; i < 8; ++i) bytes[i] = 4 * kSide, rows[i] = kSide;
    if (tail) bytes[6] = uint16_t(4 * tail), rows[7] = uint8_t(tail);
  }
};

// Loading the shapes takes about as long as a small tile's products, so it is done only on change.
void shape_registers(int tail) {
  const TileShapes wanted(tail);
  TileShapes present(0);
  asm volatile("sttilecfg %0" : "=m"(present));
  if (memcmp(&wanted, &present, sizeof wanted)) asm volatile("ldtilecfg %0" ::"m"(wanted));
}

#define SUREFOOT_MULTIPLY(sum, queries, rows)                \
  _tile_loadd(rows, x + sum * kSide, kTileRows * sizeof *x); \
  _tile_dpbsud(sum, queries, rows)

SUREFOOT_INLINE void multiply(const TileJob& job, int first) {
  _tile_zero(0);
  _tile_zero(1);
  _tile_zero(2);
  _tile_zero(3);
  const uint32_t *x = job.rows, *q = job.queries + first * job.words;
  for (int64_t left = job.words; left >= kSide; left -= kSide) {
    _tile_loadd(4, q, job.words * sizeof *q);
    SUREFOOT_MULTIPLY(0, 4, 5);
    SUREFOOT_MULTIPLY(1, 4, 5);
    SUREFOOT_MULTIPLY(2, 4, 5);
    SUREFOOT_MULTIPLY(3, 4, 5);
    q += kSide, x += kSide * kTileRows;
  }
  if (job.words % kSide) {
    _tile_loadd(6, q, job.words * sizeof *q);
    SUREFOOT_MULTIPLY(0, 6, 7);
    SUREFOOT_MULTIPLY(1, 6, 7);
    SUREFOOT_MULTIPLY(2, 6, 7);
    SUREFOOT_MULTIPLY(3, 6, 7);
  }
}

using Sums = int32_t[kSide][kTileRows];

SUREFOOT_INLINE void store(Sums sums) {
  asm volatile("" ::: "memory");  // GCC's tile intrinsics do not say that they touch memory
  _tile_stored(0, sums[0], sizeof sums[0]);
  _tile_stored(1, sums[0] + kSide, sizeof sums[0]);
  _tile_stored(2, sums[0] + 2 * kSide, sizeof sums[0]);
  _tile_stored(3, sums[0] + 3 * kSide, sizeof sums[0]);
  asm volatile("" ::: "memory");
}

// Tests queries [from, to) of the 16 that begin at `first`.
SUREFOOT_INLINE Hit* test(const TileJob& job, Sums sums, int first, int from, int to, Hit* hits) {
  for (int query = from; query < to; ++query) {
    const int32_t* row = sums[query - first];
    const auto part = [&](int i) {
      return Avx512Ops::load_ints(row + i * kSide) + job.start[query];
    };
    hits =
        Strip<Avx512VnniOps, Vnni>{part(0), part(1), part(2), part(3)}.finish(job, query, 0, hits);
  }
  return hits;
}

int scan_amx(const TileJob& job, Hit* const hits) {
  if (job.count < kSide) return scan_tile<Avx512VnniOps, Vnni>(job, hits);
  shape_registers(int(job.words % kSide));
  // A last block of under 16 queries steps back over the one before it.
  const auto block = [&](int from) { return from + kSide <= job.count ? from : job.count - kSide; };
  multiply(job, 0);
  combine_factors(job, job.gain, job.error, job.lift);
  Prefetcher prefetcher(job, (job.count + kSide - 1) / kSide);
  alignas(64) Sums sums;
  Hit* end = hits;
  for (int from = 0; from < job.count; from += kSide) {
    store(sums);
    if (from + kSide < job.count) multiply(job, block(from + kSide));  // overlaps the tests
    prefetcher.advance();
    end = test(job, sums, block(from), from, block(from) + kSide, end);
  }
  return int(end - hits);
}

}  // namespace

extern const Kernel kAmx = make_kernel<Avx512VnniOps>("amx", scan_amx);

}  // namespace surefoot
