// What the cell bound and the prefix bound need of each vector. surefoot._protocols.pruning states
// them, and docs/exactness.md proves them.
#pragma once

#include "../pack.h"

namespace surefoot {

inline double squared_length(const Kernel& kernel, const double* values, int64_t padded) {
  double key;
  kernel.keys(Measure::kProduct, values, values, 1, padded, &key);
  return -key;
}

// A matrix's columns, padded with zeros to whole panels: [panel][dimension][kPanelColumns].
struct Panels {
  const double* values;
  int64_t columns;
};

struct Cells {
  Panels centres;              // widened
  const double* radii;         // as distances
  const double* inverse_gaps;  // [cell][cell]; for the product, the centres' lengths instead
};

// `out` is [query][cell]: the query's gain, times a key that no row of the cell is below.
// `homes` gets each query's best centre.
void least_keys(const Kernel&, const Matrix& queries, Measure, const Cells&, const double* gains,
                float* out, int32_t* homes, Team&);

// Writes the prefixes, [vector][axes.columns], of the normalized vectors at `positions`, or of the
// first ones if that is null. With no axes it writes those vectors whole, and padded.
void project(const Kernel&, const Matrix& vectors, const int32_t* positions, int64_t count, Measure,
             const Normalization&, const Panels& axes, const double* tail, double* out, Team&);

}  // namespace surefoot
