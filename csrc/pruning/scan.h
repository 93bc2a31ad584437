// A shortlist from only the cells that a query reaches, or from only a prefix of most rows.
#pragma once

#include "../shortlist.h"

namespace surefoot {

struct CellVisits {
  int64_t count;
  const int32_t* edges;     // cell c's tiles are edges[c] ... edges[c + 1] - 1
  const float* least_keys;  // [query][cell], from `least_keys`
  const int32_t* homes;
  const double* offsets;  // each query's score is its offset less its gain times the key
};

// The queries and the cells' centres: normalized vectors, or their prefixes, padded like rows.
// Each cell's rows were packed about its centre, so the queries are packed again for each.
struct Vectors {
  Matrix queries;
  const double* centres;  // null if all are at the origin
  double grid;
  bool from_keys;  // whether a Euclidean score is just minus the gain times the key
};

// When the scan reads prefixes: the whole rows, with which each of its hits is bounded again.
struct WholeRows {
  const char* codes;  // [packed position][dims] of int8 or int16
  int64_t dims, code_bytes;
  const float* bias;
  const Tile* tiles;
  PackedQueries queries;  // of int16
  int64_t most;           // a query that needs more of them overflows
};

struct RowsRead {
  int64_t scanned = 0, whole = 0;
};

// Rows that are not allowed must have a bias of -infinity. `read` gets each query's counts.
Shortlist pruned_shortlist(const Kernel&, const Format&, const PackedRows&, const Vectors&,
                           const Request&, const CellVisits&, const WholeRows*, RowsRead* read,
                           Team&);

}  // namespace surefoot
