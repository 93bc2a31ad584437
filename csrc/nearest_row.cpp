#include "nearest_row.h"

#include <cmath>
#include <limits>
#include <stdexcept>

namespace surefoot {
namespace {

// With more values, or more of them past so many dimensions, an integer scan is the quicker. Fewer
// queries do not repay rounding the rows (`surefoot bench sweep` on a Zen 5, AVX2 and AVX-512).
constexpr int64_t kMostValues = 1 << 15, kFewDims = 16, kMostFurtherValues = 1 << 14;
constexpr int64_t kFewestQueries = 4 * kTileRows;
// A tile of longer queries leaves the first-level cache.
constexpr int64_t kMostDims = 128;
// The bias of a row that is left out.
constexpr float kLeftOut = -std::numeric_limits<float>::infinity();

bool is_float32(double value) { return std::fabs(value) < 0x1p120 && float(value) == value; }

}  // namespace

bool NearestRow::suits(Measure measure, int64_t rows, int64_t dims, int64_t queries) {
  return measure == Measure::kSquared && dims <= kMostDims && rows * dims <= kMostValues &&
         rows * (dims - kFewDims) <= kMostFurtherValues &&
         queries >= std::max(kFewestQueries, rows / 2);
}

NearestRow::NearestRow(const Kernel& kernel, const Normalization& normalization,
                       const Stored& stored, const bool* allowed, const Matrix& queries)
    : kernel_(kernel),
      normalization_(normalization),
      stored_(stored),
      queries_(queries),
      widened_(kernel, stored.rows, false, INT32_MAX) {
  const int64_t n = stored.rows.rows, dims = queries.dims, padded = queries.padded();
  const int64_t whole = ceil_div(n, kNearestRows) * kNearestRows;
  codes_.resize(whole * (dims + 1));
  std::vector<double> values(padded);
  std::vector<float> rounded(padded);
  for (int64_t row = 0; row < whole; ++row) {
    float* const codes = &codes_[row * (dims + 1)];
    codes[dims] = kLeftOut;
    if (row >= n || (allowed && !allowed[row])) continue;
    std::copy_n(widened_.at(row, nullptr), padded, values.begin());
    const Extent extent =
        kernel.centre(values.data(), normalization.centre, normalization.scale, padded);
    kernel.round_float(values.data(), padded, rounded.data());
    std::copy_n(rounded.begin(), dims, codes);
    codes[dims] = float(-extent.squares / 2);
    longest_ = std::max(longest_, float(extent.squares));
  }
  in_float32_ = queries.element == Element::kF32 && queries.dim_stride == sizeof(float) &&
                normalization.scale < 0x1p60 && normalization.scale > 0x1p-60 &&
                std::all_of(normalization.centre, normalization.centre + dims, is_float32);
  centre_.resize(dims);
  for (int64_t j = 0; in_float32_ && j < dims; ++j) centre_[j] = float(normalization.centre[j]);
}

NearestRow::Search::Search(const NearestRow& rows)
    : rows_(rows),
      tile_((rows.queries_.dims + 1) * kTileRows + kLineWords),
      rounded_(rows.in_float32_ ? 0 : rows.queries_.dims * kTileRows),
      widened_(rows.in_float32_ ? 0 : rows.queries_.padded() * kTileRows) {}

std::bitset<kTileRows> NearestRow::Search::run(int64_t wanted, const Table& out) {
  const Kernel& kernel = rows_.kernel_;
  const Matrix& queries = rows_.queries_;
  const Normalization& normalization = rows_.normalization_;
  const int64_t dims = queries.dims, padded = queries.padded();
  // A last tile that is not whole begins with queries that are another's to answer.
  const int64_t first = std::min(wanted, queries.rows - kTileRows), others = wanted - first;
  NearestJob job{rows_.codes_.data(),
                 int(rows_.codes_.size() / (dims + 1)),
                 dims,
                 queries.data + first * queries.row_stride,
                 queries.row_stride,
                 rows_.centre_.data(),
                 1,
                 aligned(tile_.data())};
  if (rows_.in_float32_) {
    job.scale = float(normalization.scale);
  } else {
    for (int i = 0; i < kTileRows; ++i) {
      double* const values = &widened_[i * padded];
      kernel.load(queries, first + i, false, values);
      for (int64_t j = 0; j < dims; ++j) {
        rounded_[i * dims + j] = float((values[j] - normalization.centre[j]) * normalization.scale);
      }
    }
    job.queries = reinterpret_cast<const char*>(rounded_.data());
    job.stride = dims * sizeof(float);
  }
  NearestScores scores;
  kernel.nearest_scores(job, scores);

  const double* nearest[kTileRows];
  const double* const rows = rows_.widened_.at(0, nullptr);
  const int64_t stride = rows_.widened_.stride();
  int32_t found[kTileRows];
  const float last = float(rows_.stored_.rows.rows - 1);  // a score of NaN may name the padding
  for (int i = 0; i < kTileRows; ++i) found[i] = int32_t(std::min(scores.row[i], last));
  for (int i = 0; i < kTileRows; ++i) nearest[i] = rows + found[i] * stride;
  double keys[kTileRows];
  if (rows_.in_float32_) {
    const bool more = first + 2 * kTileRows <= queries.rows;
    kernel.paired_float_keys(job.queries, job.stride, nearest, dims,
                             more ? kTileRows * job.stride : 0, keys);
  } else {
    kernel.paired_keys(reinterpret_cast<const char*>(widened_.data()), padded * sizeof(double),
                       nearest, padded, 0, keys);
  }

  const float share = float(dims + 8) * 0x1p-22f, longest = rows_.longest_;
  const double gain = normalization.scale * normalization.scale / 2;
  int32_t certain[kTileRows], all_certain = 1, faulty = 0;
  for (int i = 0; i < kTileRows; ++i) {
    const float margin = share * (scores.squares[i] + longest) + 1;
    all_certain &= certain[i] = scores.first[i] - scores.second[i] > margin;
    faulty |=
        certain[i] & !(scores.squares[i] / 2 - float(gain * keys[i]) <= scores.first[i] + margin);
  }
  if (faulty) throw std::out_of_range("a row scored above its own upper bound");
  const int64_t* const ids = rows_.stored_.ids;
  for (int64_t i = others; i < kTileRows; ++i) out.ids[first + i] = ids[found[i]];
  std::copy(keys + others, keys + kTileRows, out.keys + wanted);
  std::bitset<kTileRows> doubtful;
  for (int i = 0; !all_certain && i < kTileRows; ++i) doubtful[i] = !certain[i];
  return doubtful >> size_t(others);
}

}  // namespace surefoot
