// Rows in the form that the exact formula reads.
#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "kernel.h"
#include "sort.h"

namespace surefoot {

constexpr double kZeroVectorKey = 2;  // cosine distance 1
// Every row is widened beforehand only up to this many values, which fit in a cache.
constexpr int64_t kMostWidenedValues = 1 << 20;

// The first address on a cache line's boundary, at most kLineWords elements on. A vector load that
// straddles two lines costs two.
template <class T>
T* aligned(T* memory) {
  return memory + (0 - uintptr_t(memory)) % 64 / sizeof(T);
}

// A matrix's rows as the formula reads them. They are widened at each use, unless they already
// have that form, or are used so often that widening them all once is quicker.
class WidenedRows {
 public:
  WidenedRows(const Kernel& kernel, const Matrix& matrix, bool unit, int64_t uses)
      : kernel_(kernel), matrix_(matrix), unit_(unit) {
    const int64_t padded = matrix.padded();
    if (!unit && matrix.element == Element::kF64 && matrix.dim_stride == 8 &&
        matrix.dims == padded && (uintptr_t(matrix.data) | uintptr_t(matrix.row_stride)) % 8 == 0) {
      ready_ = reinterpret_cast<const double*>(matrix.data);
      stride_ = matrix.row_stride / 8;
    } else if (uses >= 2 * matrix.rows && matrix.rows * padded <= kMostWidenedValues) {
      values_.reset(new double[matrix.rows * padded + kLineWords]);
      double* const values = aligned(values_.get());
      zero_.resize(matrix.rows);
      for (int64_t i = 0; i < matrix.rows; ++i) zero_[i] = !load(i, values + i * padded);
      ready_ = values;
      stride_ = padded;
    }
  }

  // Whether `at` needs no scratch.
  bool ready() const { return ready_; }
  // From one such row to the next.
  int64_t stride() const { return stride_; }

  // Null for a row that has no direction, if the rows are to have length 1.
  const double* at(int64_t row, double* scratch) const {
    if (!ready_) return load(row, scratch) ? scratch : nullptr;
    return unit_ && zero_[row] ? nullptr : ready_ + row * stride_;
  }

 private:
  // A row whose length overflows is divided down to zeros.
  bool load(int64_t row, double* out) const {
    return kernel_.load(matrix_, row, unit_, out) &&
           (!unit_ || std::any_of(out, out + matrix_.dims, [](double x) { return x != 0; }));
  }

  const Kernel& kernel_;
  const Matrix& matrix_;
  const bool unit_;
  std::unique_ptr<double[]> values_;
  std::vector<char> zero_;
  const double* ready_ = nullptr;
  int64_t stride_ = 0;
};

}  // namespace surefoot
