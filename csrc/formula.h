// The exact formula between queries and any of a matrix's rows, in whichever form those are read
// quickest.
#pragma once

#include "widened.h"

namespace surefoot {

// Rows that the formula reads in no order, about `uses` times in all.
class FormulaRows {
 public:
  // Floats are read as they are, once their doubles would outgrow the second-level cache.
  FormulaRows(const Kernel& kernel, const Matrix& rows, Measure measure, int64_t uses)
      : kernel_(kernel),
        matrix_(rows),
        measure_(measure),
        as_floats_(measure != Measure::kChord && rows.element == Element::kF32 &&
                   rows.dim_stride == sizeof(float) &&
                   (rows.rows * rows.dims > 1 << 15 || uses < 2 * rows.rows)),
        widened_(kernel, rows, measure == Measure::kChord, as_floats_ ? 0 : uses) {}

 private:
  friend class Formula;

  const Kernel& kernel_;
  const Matrix& matrix_;
  const Measure measure_;
  const bool as_floats_;
  const WidenedRows widened_;
};

// One thread's use of the formula.
class Formula {
 public:
  Formula(const FormulaRows& rows, const Matrix& queries)
      : rows_(rows),
        queries_(queries),
        padded_(queries.padded()),
        step_(in_place() ? kMostRows
                         : int(std::clamp<int64_t>(kWidenedValues / padded_ / kFormulaRows, 1,
                                                   kMostRows / kFormulaRows) *
                               kFormulaRows)),
        row_memory_(new double[(in_place() ? 0 : step_ * padded_) + kLineWords]) {}

  // Widens `count` consecutive queries.
  void set_queries(int64_t first, int count = 1) {
    if (count > int(nonzero_.size())) {
      query_memory_.reset(new double[count * padded_ + kLineWords]);
      nonzero_.resize(count);
    }
    double* const values = aligned(query_memory_.get());
    for (int i = 0; i < count; ++i) {
      nonzero_[i] = rows_.kernel_.load(queries_, first + i, rows_.measure_ == Measure::kChord,
                                       values + i * padded_);
    }
    widened_ = {values, count, 0};
  }

  // Each query against rows row_at(0) ... row_at(count - 1). `out` is [query][count].
  template <class RowAt>
  void keys(RowAt row_at, int64_t count, double* out) {
    const Matrix& matrix = rows_.matrix_;
    const Kernel& kernel = rows_.kernel_;
    widened_.out_stride = count;
    for (int64_t at = 0; at < count; at += step_) {
      const int here = int(std::min<int64_t>(step_, count - at));
      if (rows_.as_floats_) {
        const float* addresses[kMostRows];
        for (int i = 0; i < here; ++i) {
          const char* const row = matrix.data + row_at(at + i) * matrix.row_stride;
          addresses[i] = reinterpret_cast<const float*>(row);
        }
        kernel.float_keys(rows_.measure_, widened_, addresses, here, matrix.dims, out + at);
        continue;
      }
      const double* addresses[kMostRows];
      double* const scratch = aligned(row_memory_.get());
      const int64_t slot = in_place() ? 0 : padded_;
      for (int i = 0; i < here; ++i) {
        const double* row = rows_.widened_.at(row_at(at + i), scratch + i * slot);
        addresses[i] = row ? row : widened_.values;
      }
      kernel.scattered_keys(rows_.measure_, widened_, addresses, here, padded_, out + at);
      for (int query = 0; rows_.measure_ == Measure::kChord && query < widened_.count; ++query) {
        for (int i = 0; i < here; ++i) {
          const bool zero = !nonzero_[query] || addresses[i] == widened_.values;
          if (zero) out[query * count + at + i] = kZeroVectorKey;
        }
      }
    }
  }

  const double* query(int i) const { return widened_.values + i * padded_; }
  // False for a query that has no direction, under cosine.
  bool nonzero(int i) const { return nonzero_[i]; }

 private:
  // For one call of the kernel. Rows that are widened for it stay in the first-level cache.
  static constexpr int kMostRows = 64, kWidenedValues = 2048;

  bool in_place() const { return rows_.as_floats_ || rows_.widened_.ready(); }

  const FormulaRows& rows_;
  const Matrix& queries_;
  const int64_t padded_;
  const int step_;
  std::unique_ptr<double[]> row_memory_, query_memory_;
  std::vector<char> nonzero_;
  WidenedQueries widened_{};
};

}  // namespace surefoot
