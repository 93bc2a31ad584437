// Copies a matrix on several threads, as one cannot keep up with a card's bus, or with page faults.
#pragma once

#include "kernel.h"
#include "team.h"

namespace surefoot {

// `out` gets the values, each of `width` bytes, in C order.
void copy(const Matrix& from, int64_t width, char* out, Team& team);

}  // namespace surefoot
