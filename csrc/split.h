// How a queries-by-rows job is cut into tasks.
#pragma once

#include <algorithm>
#include <cstdint>

namespace surefoot {

inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Where part `i` of `parts` nearly equal ones begins in [0, total).
inline int64_t part_start(int64_t total, int64_t parts, int64_t i) {
  return total / parts * i + std::min(i, total % parts);
}

// Tasks are blocks of queries times slices of rows. Blocks come first, since each slice has to
// find a threshold of its own.
struct Split {
  int64_t blocks, slices;

  // A block holds between `fewest` and `most` queries where there are enough.
  Split(int64_t queries, int64_t fewest, int64_t most, int64_t most_slices, int threads) {
    blocks = std::max(ceil_div(queries, most), std::min<int64_t>(threads, queries / fewest));
    if (blocks > threads) blocks = std::min(queries, ceil_div(blocks, threads) * threads);
    blocks = std::max<int64_t>(blocks, 1);
    while (blocks < threads && threads % blocks && queries <= (blocks - 1) * most) --blocks;
    slices = std::clamp<int64_t>(threads / blocks, 1, std::max<int64_t>(most_slices, 1));
  }

  int64_t tasks() const { return blocks * slices; }
};

}  // namespace surefoot
