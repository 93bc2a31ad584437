// The order of an answer: by key, and then by id.
#pragma once

#include <cstddef>
#include <cstdint>

namespace surefoot {

struct Neighbour {
  double key;
  int64_t id;

  bool operator<(const Neighbour& other) const {
    return key < other.key || (key == other.key && id < other.id);
  }
};

// As std::sort, which takes several times as long, since it mispredicts half of its comparisons.
// This orders the keys by a rounding of them, without a branch, and compares only what that leaves.
void sort_neighbours(Neighbour*, size_t count);

}  // namespace surefoot
