#include "dense.h"

#include <numeric>

namespace surefoot {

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

void DenseScan::run(const PackedQueries& queries, int64_t first, int rows) {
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
  for (int at = 0; at < rows; at += kTileRows) {
    job.rows = rows_.codes + (first + at) * rows_.words;
    job.next_rows = at + kTileRows < rows ? job.rows + kTileRows * rows_.words : job.rows;
    job.bias = rows_.bias + first + at;
    job.tile = rows_.tiles[(first + at) / kTileRows];
    job.lanes = std::min(kTileRows, rows - at);
    job.upper_bounds = values_ + at;
    job.maxima = maxima_ + at / 4;
    scan_(job, nullptr);
  }
}

// Floats are read as they are, once their doubles would outgrow the second-level cache.
CandidateRows::CandidateRows(const Kernel& kernel, const Matrix& rows, Measure measure,
                             const int32_t* order, int64_t uses)
    : kernel_(kernel),
      matrix_(rows),
      measure_(measure),
      order_(order),
      as_floats_(measure != Measure::kChord && rows.element == Element::kF32 &&
                 rows.dim_stride == sizeof(float) && rows.rows * rows.dims > 1 << 15),
      widened_(kernel, rows, measure == Measure::kChord, as_floats_ ? 0 : uses) {}

Formula::Formula(const CandidateRows& rows, const Matrix& queries)
    : rows_(rows),
      queries_(queries),
      padded_(queries.padded()),
      memory_((1 + kRowsAtOnce) * padded_ + kLineWords),
      values_(aligned(memory_.data())) {}

void Formula::set_query(int64_t query) {
  nonzero_ = rows_.kernel_.load(queries_, query, rows_.measure_ == Measure::kChord, values_);
}

void Formula::keys(const Candidate* candidates, int count, double* out) {
  const Matrix& matrix = rows_.matrix_;
  const auto row_of = [&](int i) { return int64_t(rows_.order_[candidates[i].position]); };
  if (rows_.as_floats_) {
    const float* addresses[kRowsAtOnce];
    for (int i = 0; i < count; ++i) {
      addresses[i] = reinterpret_cast<const float*>(matrix.data + row_of(i) * matrix.row_stride);
    }
    return rows_.kernel_.float_keys(rows_.measure_, values_, addresses, count, matrix.dims, out);
  }
  const double* addresses[kRowsAtOnce];
  for (int i = 0; i < count; ++i) {
    const double* row = rows_.widened_.at(row_of(i), values_ + (1 + i) * padded_);
    addresses[i] = row ? row : values_;
  }
  rows_.kernel_.scattered_keys(rows_.measure_, values_, addresses, count, padded_, out);
  if (rows_.measure_ != Measure::kChord) return;
  for (int i = 0; i < count; ++i) {
    if (!nonzero_ || addresses[i] == values_) out[i] = kZeroVectorKey;
  }
}

}  // namespace surefoot
