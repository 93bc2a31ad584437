// Looks for NaN and infinity on several threads, as one takes longer than a scan of few rows does.
#pragma once

#include "team.h"

namespace surefoot {

bool all_finite(const float* values, int64_t count, Team&);

}  // namespace surefoot
