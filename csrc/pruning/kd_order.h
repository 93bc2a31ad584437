// Puts points in k-d order: each span of a leaf times a power of two lies on one side of a median.
#pragma once

#include "../kernel.h"
#include "../team.h"

namespace surefoot {

// Widens each row into `points`, [row][dims + 1], with its position as the last value, and orders
// them down to spans of `finest` points. A zero vector under cosine has the position -1 - row.
void kd_order(const Kernel&, const Matrix& rows, Measure, int64_t finest, double* points, Team&);

inline int32_t stored_row(int32_t position) { return position < 0 ? -1 - position : position; }

}  // namespace surefoot
