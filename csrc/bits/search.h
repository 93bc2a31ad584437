// Hamming and Jaccard search over rows of packed bits.
#pragma once

#include <vector>

#include "../team.h"
#include "kernel.h"

namespace surefoot::bits {

// The values match surefoot._protocols.metrics.Measure.
enum class Measure { kHamming = 5, kJaccard = 6 };

// The kernel that goes with the float kernel of this name.
const Kernel& kernel_for(const char* name);

struct Rows {
  const uint8_t* data;
  int64_t count, bytes, stride;

  const uint8_t* operator[](int64_t row) const { return data + row * stride; }
  // In a tile. The last plane is all zeros.
  int64_t planes() const { return (bytes + 7) / 8 * 64 + 1; }
};

// For each query, at most k of the rows that pass and whose key is at most its limit.
struct Request {
  Measure measure;
  int64_t k;
  const double* limits;
  int64_t room;  // more rows than this in all throw NoRoom, unless it is negative
  // If there are groups, a row passes when (groups[row] == named[query]) == inside.
  const int32_t *groups, *named;
  bool inside;

  bool passes(int64_t query, int64_t row) const {
    return !groups || (groups[row] == named[query]) == inside;
  }
};

struct NoRoom {};

// Each query's rows, nearest first, one query after another.
struct Found {
  std::vector<int64_t> counts, ids;
  std::vector<double> keys;
};

// Query i's rows are rows[starts[i]] ... rows[starts[i] + counts[i] - 1]. Null `rows` count from 0.
struct Ranges {
  const int64_t *starts, *counts;
  const int32_t* rows;
};

// The formula on each query's own rows, less any that `allowed` leaves out.
Found compare(const Kernel&, const Rows&, const int64_t* ids, const bool* allowed,
              const Rows& queries, const Ranges&, const Request&, Team&);

// Rows as planes, in ascending order of their bit counts. Every array is in that order.
struct Sliced {
  const Plane* planes;  // [tile][plane]
  int64_t count;
  const int32_t* bit_counts;
  const int64_t* ids;
  const int64_t* lowest_ids;  // of each tile
  const Plane* allowed;       // for each tile; never an absent row
};

// Rows are narrower than 2^kMostDigits bits.
Found scan(const Kernel&, const Sliced&, const Rows& queries, const Request&, Team&);

void count_bits(const Kernel&, const Rows&, int32_t* out, Team&);

void slice(const Kernel&, const Rows&, const int32_t* order, Plane* out, Team&);

// A byte for each bit: its row's weight if it is set, and otherwise 0.
void unpack(const Rows&, const uint8_t* weights, uint8_t* out, Team&);

// The bit counts that rows have, and the weight of each. A row's score is its weight times the
// number of bits that it has in common with the query.
struct Weights {
  int64_t count;
  const int32_t* bit_counts;
  const uint8_t* values;
};

// For each query, the least score of any row whose Jaccard key could be at most the query's key,
// and the least of any whose key could be below it. Infinity where there can be no such row.
void least_scores(const Weights&, int64_t queries, const int32_t* bit_counts, const double* keys,
                  double* at_most, double* below, Team&);

}  // namespace surefoot::bits
