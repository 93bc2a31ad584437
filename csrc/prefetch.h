// Hints for memory that is read out of order.
#pragma once

#include <algorithm>

#include "kernel.h"

namespace surefoot {

inline void prefetch(const void* address) {
#if defined(__GNUC__)
  __builtin_prefetch(address);
#endif
}

// The start of a row; the processor follows a longer one by itself.
inline void prefetch_row(const Matrix& matrix, int64_t row) {
  const char* start = matrix.data + row * matrix.row_stride;
  const int64_t bytes = matrix.dim_stride > 8 ? 0 : matrix.dims * matrix.dim_stride;
  for (int64_t at = 0; at < std::min<int64_t>(bytes, 1024); at += 64) prefetch(start + at);
}

}  // namespace surefoot
