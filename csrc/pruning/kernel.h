// What the searches that skip rows need from an instruction set.
#pragma once

#include <cstdint>

namespace surefoot {

enum class Measure;

// A k-d tree's node has so many children, and its leaf so many rows.
constexpr int kFanout = 8, kLeafRows = 32, kMostTreeDims = 8;

// Columns are laid out in panels of so many, and are summed with so many vectors at once.
constexpr int kPanelColumns = 32, kPanelVectors = 4;

// Writes keys, and returns a bit for each that is at most `limit`.
using KeysUpTo = uint32_t (*)(const double* query, const double* values, double limit, double* out);

struct TreeKeys {
  // For boxes laid out [low, high][dimension][child]: no row in a box has a lower key. The next
  // kFanout bits of the result mark the lowest.
  KeysUpTo boxes;
  // For rows laid out [dimension][row]: the exact formula.
  KeysUpTo leaf;
};

struct PruningKernel {
  TreeKeys (*tree_keys)(Measure, int dims);
  // For each key, how many are lower. Both arrays have room for a multiple of eight.
  void (*ranks)(const double* keys, int count, int64_t* out);
  // Adds the measure's terms, in order, for vectors that lie `stride` apart and a panel that is
  // [dimension][column]. `out` is [vector][column].
  void (*panel_sums)(Measure, const double* vectors, int64_t stride, const double* panel,
                     int64_t dims, double* out);
  // Of each row with its own query: for rows of int8 codes, and for rows of int16.
  void (*whole_products[2])(const char* const* rows, const int16_t* const* queries, int count,
                            int64_t dims, int32_t* out);
};

}  // namespace surefoot
