#include "pack.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>
#include <vector>

#include "prefetch.h"
#include "split.h"
#include "widened.h"

namespace surefoot {
namespace {

// These match surefoot._protocols.bounds.
constexpr double kMargin = 0x1p-20, kTiny = 0x1p-60, kFarthest = 0x1p60, kHuge = 0x1p126;

// Rounding adds at most 2.9 to the length of the 32 codes that share a narrow sum. By the
// Cauchy-Schwarz inequality the sum is then below 181^2, and fits in 16 bits.
constexpr double kNarrowLength = 178;
// Likewise for a whole vector of up to 2^20 int16 codes, and a sum of 32 bits.
constexpr double kInt16Length = 32767;

constexpr int64_t kValuesPerTask = 1 << 17;

float rounded_up(double value) { return float(value * (1 + kMargin)); }

// Of a positive, normal number.
double leading_power_of_two(double value) {
  uint64_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  bits &= ~uint64_t{0} << 52;
  std::memcpy(&value, &bits, sizeof bits);
  return value;
}

// One thread's buffers and the steps that rows and queries share.
class Encoder {
 public:
  Encoder(const Kernel& kernel, const Matrix& matrix, const Normalization& normalization,
          const Format& format)
      : kernel_(kernel),
        matrix_(matrix),
        normalization_(normalization),
        format_(format),
        padded_(matrix.padded()),
        zeros_(padded_),
        codes_(padded_) {}

  // A zero vector under cosine counts as a unit vector along an axis of its own.
  Extent normalize(int64_t row, double* values) const {
    const bool nonzero = kernel_.load(matrix_, row, format_.measure == Measure::kChord, values);
    Extent extent = kernel_.centre(values, normalization_.centre, normalization_.scale, padded_);
    if (!nonzero) extent.squares += normalization_.scale * normalization_.scale;
    return extent;
  }

  // Widens an extent to the peak that a vector must be scaled by for narrow sums to fit.
  void fit_narrow_sums(const double* values, Extent& extent) const {
    if (!format_.narrow()) return;
    const double peak = kernel_.narrow_length(values, padded_) * (127 / kNarrowLength);
    extent.highest = std::max(extent.highest, peak);
  }

  // For vectors that lie within an extent.
  float step(const Extent& extent, double grid) const {
    if (format_.bits == 32) return 1;
    if (format_.bits == 16) {  // a power of two, so that integers that fit stay exact
      const double least = std::max(std::sqrt(extent.squares) / kInt16Length, kTiny);
      return float(2 * leading_power_of_two(least));
    }
    if (grid > 0 && extent.highest <= 127 * grid && extent.lowest >= -128 * grid)
      return float(grid);
    return float(std::max(std::max(extent.highest, -extent.lowest) / 127, kTiny));
  }

  // Fills codes() and returns the length of what was lost. For the measures that are no product,
  // that is in their own norm and includes this vector's share of the scan's rounding.
  // The row `next` is prefetched.
  double encode(double* values, float step, int offset, int64_t next) {
    const char* const ahead = matrix_.data + next * matrix_.row_stride;
    const double share = format_.product() ? 0 : format_.rounding * norm(format_.measure, values);
    double squares;
    if (format_.bits == 8) {
      auto* const codes = reinterpret_cast<uint8_t*>(codes_.data());
      squares = kernel_.round_int8(values, padded_, step, offset, codes, ahead);
    } else if (format_.bits == 16) {
      auto* const codes = reinterpret_cast<int16_t*>(codes_.data());
      squares = kernel_.round_int16(values, padded_, step, codes, ahead);
    } else {
      squares = kernel_.round_float(values, padded_, codes_.data());
    }
    return format_.product() ? std::sqrt(squares) : norm(format_.measure, values) + share;
  }

  double norm(Measure measure, const double* values) const {
    double result;
    kernel_.keys(measure, values, zeros_.data(), 1, padded_, &result);
    return result;
  }

  const char* codes() const { return reinterpret_cast<const char*>(codes_.data()); }
  const double* zeros() const { return zeros_.data(); }

 private:
  const Kernel& kernel_;
  const Matrix& matrix_;
  const Normalization& normalization_;
  const Format& format_;
  const int64_t padded_;
  const std::vector<double> zeros_;
  std::vector<float> codes_;
};

// Calls body(first, last) on pieces of [0, count), each of about kValuesPerTask values.
template <class Body>
void in_pieces(int64_t count, int64_t values_each, Team& team, Body body) {
  const int64_t piece = std::max<int64_t>(1, kValuesPerTask / values_each);
  team.run(ceil_div(count, piece),
           [&](int64_t i) { body(i * piece, std::min(count, (i + 1) * piece)); });
}

// Writes a row's words to its place in a tile, so many side by side.
template <int kTogether>
void scatter(const char* codes, int64_t words, uint32_t* out) {
  for (int64_t word = 0; word < words; word += kTogether) {
    std::memcpy(out + word * kTileRows, codes + 4 * word, 4 * kTogether);
  }
}

// Rows narrower than this are kept between a tile's two passes; wider ones are read twice.
constexpr int64_t kKeptDims = 4096;

void pack_tile(Encoder& encoder, const Matrix& rows, const Normalization& normalization,
               const Format& format, const PackedRows& out, int64_t tile, double* buffer) {
  const int32_t* order = out.order + tile * kTileRows;
  const int count = int(std::min<int64_t>(kTileRows, out.count - tile * kTileRows));
  const int64_t slot = rows.dims <= kKeptDims ? rows.padded() : 0;
  const bool biased = format.measure == Measure::kSquared || format.measure == Measure::kChord;
  float* bias = out.bias + tile * kTileRows;

  double highest = 0, lowest = 0, longest = 0;
  for (int i = 0; i < count; ++i) {
    if (tile * kTileRows + i + 4 < out.count) prefetch_row(rows, order[i + 4]);
    Extent extent = encoder.normalize(order[i], buffer + i * slot);
    encoder.fit_narrow_sums(buffer + i * slot, extent);
    highest = std::max(highest, extent.highest);
    lowest = std::min(lowest, extent.lowest);
    longest = std::max(longest, extent.squares);
    bias[i] = float(kTiny - (biased ? (1 - kMargin) * extent.squares / 2 : 0));
  }
  std::fill(bias + count, bias + kTileRows, -std::numeric_limits<float>::infinity());

  const float step = encoder.step({longest, highest, lowest}, normalization.grid);
  uint32_t* codes = out.codes + tile * out.words * kTileRows;
  if (count < kTileRows) std::fill_n(codes, out.words * kTileRows, 0);
  double residual = 0;
  for (int i = 0; i < count; ++i) {
    if (!slot) encoder.normalize(order[i], buffer);
    const int32_t next = order[tile * kTileRows + kTileRows + i < out.count ? kTileRows + i : i];
    const double lost = encoder.encode(buffer + i * slot, step, format.layout.row_offset, next);
    residual = std::max(residual, lost);
    if (format.bits == 8 && format.layout.paired) {
      scatter<2>(encoder.codes(), out.words, codes + 2 * i);
    } else {
      scatter<1>(encoder.codes(), out.words, codes + i);
    }
  }

  const double length = std::sqrt(longest);
  const auto [bottom, top] = std::minmax_element(bias, bias + count);
  const double slack = 2 * kTiny + (biased ? 2 * kMargin * longest : 0);
  Tile& factors = out.tiles[tile];
  factors.step = step;
  factors.max_bias = *top;
  factors.slack = rounded_up(slack);
  factors.group_slack = rounded_up(count < kTileRows ? kHuge : double(*top) - *bottom + slack);
  if (format.product()) {
    factors.residual = rounded_up(residual + format.rounding * (length + residual));
    factors.length = rounded_up(length);
  } else {
    factors.residual = rounded_up(residual);
    factors.length = 1;
  }
}

// What a query's int8 sums start from, to cancel the rows' offset.
void write_starts(const int8_t* codes, int64_t words, const Format& format, int32_t* out) {
  const int32_t factor = -format.layout.row_offset;
  if (!format.narrow()) {
    *out = 0;
    for (int64_t first = 0; format.bits == 8 && first < 4 * words; first += 256) {
      int16_t sum = 0;  // it fits, and a vector holds twice as many
      for (int64_t j = first, end = std::min(4 * words, first + 256); j < end; ++j) sum += codes[j];
      *out += factor * sum;
    }
    return;
  }
  for (int64_t first = 0; first < words; first += kNarrowWords) {
    const int count = int(std::min<int64_t>(kNarrowWords, words - first));
    uint32_t halves = 0;  // both sums at once, of codes that are 128 too high
    for (int i = 0; i < count; ++i) {
      uint32_t word;
      std::memcpy(&word, codes + 4 * (first + i), sizeof word);
      word ^= 0x80808080;
      halves += (word & 0x00ff00ff) + (word >> 8 & 0x00ff00ff);
    }
    const int32_t low = int32_t(halves & 0xffff) - 256 * count;
    const int32_t high = int32_t(halves >> 16) - 256 * count;
    *out++ = int32_t(uint16_t(factor * low) | uint32_t(factor * high) << 16);
  }
}

void pack_query(Encoder& encoder, const Kernel& kernel, const Matrix& queries,
                const Normalization& normalization, const Format& format, const PackedQueries& out,
                int64_t words, double* terms, int64_t i, double* values) {
  const int64_t padded = queries.padded();
  double offset = 0, gain = normalization.scale, size = 0, grid = normalization.grid;
  Extent extent;
  if (format.measure == Measure::kProduct) {
    // Scaling a query keeps its order of rows, so each is brought to a peak in [1/2, 1).
    kernel.load(queries, i, false, values);
    int exponent;
    std::frexp(encoder.norm(Measure::kChebyshev, values), &exponent);
    const double scale = std::ldexp(1.0, -exponent);
    extent = kernel.centre(values, encoder.zeros(), scale, padded);
    for (int64_t j = 0; j < queries.dims; ++j) {
      const double term = values[j] * (normalization.centre[j] * normalization.scale);
      offset -= term, size += std::fabs(term);
    }
    gain *= scale, grid = 0;
  } else {
    extent = encoder.normalize(i, values);
    if (format.product()) offset = size = extent.squares / 2, gain *= normalization.scale / 2;
  }
  if (!(extent.squares <= kFarthest * kFarthest)) {  // beyond float32: never certified
    std::fill_n(values, padded, 0.0);
    extent = {0, 0, 0};
    offset = std::numeric_limits<double>::quiet_NaN();
  }
  encoder.fit_narrow_sums(values, extent);
  // vpmaddubsw saturates. A row's code is at most 255, so two neighbouring codes of a query may add
  // up to 128, of which rounding takes 1.
  if (format.narrow()) extent.highest = std::max(extent.highest, kernel.pair_peak(values, padded));
  const float step = encoder.step(extent, grid);
  const double residual = encoder.encode(values, step, 0, std::min(i + 1, out.count - 1));
  std::memcpy(out.codes + i * words, encoder.codes(), 4 * words);
  write_starts(reinterpret_cast<const int8_t*>(encoder.codes()), words, format,
               out.start + i * out.starts);
  out.step[i] = step;
  out.length[i] = format.product() ? rounded_up(std::sqrt(extent.squares) + residual) : 1;
  out.residual[i] = rounded_up(residual);
  terms[i] = offset, terms[out.count + i] = gain, terms[2 * out.count + i] = size;
}

}  // namespace

void compute_norms(const Kernel& kernel, const Matrix& rows, Measure measure, const double* centre,
                   double* out, Team& team) {
  in_pieces(rows.rows, rows.dims, team, [&](int64_t first, int64_t last) {
    std::vector<double> values(rows.padded());
    for (int64_t i = first; i < last; ++i) {
      const bool nonzero = kernel.load(rows, i, measure == Measure::kChord, values.data());
      kernel.keys(Measure::kSquared, values.data(), centre, 1, rows.padded(), out + i);
      if (!nonzero) out[i] += 1;
    }
  });
}

void pack_rows(const Kernel& kernel, const Matrix& rows, const Normalization& normalization,
               const Format& format, const PackedRows& out, Team& team) {
  const int64_t tiles = ceil_div(out.count, kTileRows);
  in_pieces(tiles, rows.dims * kTileRows / 8, team, [&](int64_t first, int64_t last) {
    Encoder encoder(kernel, rows, normalization, format);
    std::vector<double> buffer(rows.padded() * (rows.dims <= kKeptDims ? kTileRows : 1));
    for (int64_t tile = first; tile < last; ++tile) {
      pack_tile(encoder, rows, normalization, format, out, tile, buffer.data());
    }
  });
}

std::vector<float> masked_bias(const PackedRows& rows, const bool* allowed) {
  std::vector<float> bias(rows.bias, rows.bias + ceil_div(rows.count, kTileRows) * kTileRows);
  for (int64_t i = 0; i < rows.count; ++i) {
    bias[i] = allowed[rows.order[i]] ? bias[i] : -std::numeric_limits<float>::infinity();
  }
  return bias;
}

void pack_queries(const Kernel& kernel, const Matrix& queries, const Normalization& normalization,
                  const Format& format, const PackedQueries& out, double* terms, Team& team) {
  const int64_t words = format.words(queries.dims);
  in_pieces(out.count, queries.dims, team, [&](int64_t first, int64_t last) {
    Encoder encoder(kernel, queries, normalization, format);
    const std::unique_ptr<double[]> values(new double[queries.padded() + kLineWords]);
    for (int64_t i = first; i < last; ++i) {
      pack_query(encoder, kernel, queries, normalization, format, out, words, terms, i,
                 aligned(values.get()));
    }
  });
}

}  // namespace surefoot
