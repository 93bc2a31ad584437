#include "dense.h"

#include <numeric>

namespace surefoot {

// So many bytes of codes stay in the second-level cache, and need no prefetching.
constexpr int64_t kCachedBytes = 512 << 10;

// A stride of an odd number of tiles keeps the queries' bounds out of each other's cache sets.
DenseScan::DenseScan(const Kernel& kernel, const Format& format, const PackedRows& rows,
                     int most_queries, int64_t most_rows)
    : kernel_(kernel),
      scan_(format.scan(kernel.dense)),
      rows_(rows),
      stride_((ceil_div(most_rows, kTileRows) | 1) * kTileRows),
      memory_(new float[most_queries * (stride_ + stride_ / 4) + kLineWords]),
      values_(aligned(memory_.get())),
      maxima_(values_ + most_queries * stride_) {}

void DenseScan::run(const PackedQueries& queries, int64_t first, int rows, Team* team) {
  float gain[kDenseQueries], error[kDenseQueries], addend[kDenseQueries];
  int32_t listed[kDenseQueries];
  std::iota(listed, listed + kDenseQueries, 0);
  TileJob job{};
  job.words = rows_.words;
  job.count = int(queries.count);
  job.queries = queries.codes;
  job.start = queries.start;
  job.step = queries.step;
  job.length = queries.length;
  job.residual = queries.residual;
  job.gain = gain;
  job.error = error;
  job.addend = addend;
  job.listed = listed;
  job.stride = stride_;
  rows_here_ = rows;
  const bool cached = 4 * rows * rows_.words <= kCachedBytes;
  for (int at = 0; at < rows && !(team && team->stopped()); at += kTileRows) {
    job.rows = rows_.codes + (first + at) * rows_.words;
    job.next_rows =
        !cached && at + kTileRows < rows ? job.rows + kTileRows * rows_.words : job.rows;
    job.bias = rows_.bias + first + at;
    job.tile = rows_.tiles[(first + at) / kTileRows];
    job.lanes = std::min(kTileRows, rows - at);
    job.upper_bounds = values_ + at;
    job.maxima = maxima_ + at / 4;
    scan_(job, nullptr);
  }
}

}  // namespace surefoot
