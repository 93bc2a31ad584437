// k-means' assignment: each row's nearest centre. The rows are the scan's queries.
#pragma once

#include "pack.h"

namespace surefoot {

// The rows of k-means, packed once by pack_queries, and what is kept of them between rounds.
struct Assigned {
  Matrix rows;
  PackedQueries packed;
  const double* terms;
  int32_t* labels;
  // Hamerly's bounds on normalized distances: to the row's own centre, and to any other.
  float *own, *others;
};

struct Centres {
  Matrix matrix;
  PackedRows packed;
  // No centre has moved farther since `labels` and the bounds were written. Null if they were not.
  const float* moves;
};

// Gives each row the centre with the lowest key, the first of equals. Returns false, leaving labels
// and bounds of no use, once the formula has been needed for more than `most_keys` pairs.
bool assign(const Kernel&, const Format&, const Assigned&, const Centres&, int64_t most_keys,
            Team&);

}  // namespace surefoot
