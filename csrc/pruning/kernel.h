// What the searches that skip rows need from an instruction set.
#pragma once

#include <cstdint>

namespace surefoot {

enum class Measure;

// A k-d tree's node has so many children, and its leaf so many rows.
constexpr int kFanout = 8, kLeafRows = 32, kMostTreeDims = 8;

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
};

}  // namespace surefoot
