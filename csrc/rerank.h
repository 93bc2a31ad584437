// The float64 formula over listed rows, and the selection by (key, id).
#pragma once

#include <vector>

#include "kernel.h"
#include "team.h"

namespace surefoot {

// Keep at most k rows a query, of those whose key is at most `limit`.
struct Wanted {
  int64_t k;
  double limit;
};

struct Stored {
  Matrix rows;
  const int64_t* ids;
  Measure measure;
};

// Query i's rows are [starts[i], starts[i] + counts[i]).
struct Listed {
  const int64_t *starts, *counts;
  const int32_t* rows;
  const float* upper_bounds;
  const double* gains;
};

// Each query's rows, nearest first, one query after another.
struct Ranked {
  std::vector<int64_t> counts, ids;
  std::vector<double> keys;
  // For each query, the least gain * key + upper bound among the listed rows.
  std::vector<double> lowest;
};

Ranked rerank(const Kernel&, const Stored&, const Matrix& queries, const Listed&, Wanted, Team&);

// [query][k], padded with (infinity, -1).
struct Table {
  double* keys;
  int64_t* ids;
};

// Compares every query with `count` rows: those in `rows`, or the first ones if it is null.
// The answer goes to `table` instead, if there is one.
Ranked compare_all(const Kernel&, const Stored&, const Matrix& queries, const int64_t* rows,
                   int64_t count, Wanted, Team&, const Table* table = nullptr);

// Query i's rows are rows[starts[i]] ... rows[starts[i] + counts[i] - 1].
struct Ranges {
  const int64_t *starts, *counts;
  const int32_t* rows;
};

// Compares each query with its own rows. Consecutive queries with one range share its widening.
// The answer goes to `table` instead, if there is one.
// Throws std::out_of_range if a range names a row that does not exist.
Ranked compare_ranges(const Kernel&, const Stored&, const Matrix& queries, const Ranges&, Wanted,
                      const Table* table, Team&);

// Query i is paired with rows[offsets[i]] ... rows[offsets[i + 1] - 1].
struct Pairs {
  const int64_t* offsets;
  int64_t* rows;
  double* keys;  // out, one for each entry of `rows`
};

// Writes each pair's key. With `sort`, each query's rows and keys are then put in order of key,
// ties staying as listed. Returns whether all keys are finite; a query with others is not sorted.
bool pair_keys(const Kernel&, const Matrix& rows, Measure, const Matrix& queries, const Pairs&,
               bool sort, Team&);

}  // namespace surefoot
