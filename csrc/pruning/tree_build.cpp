#include <algorithm>
#include <numeric>

#include "kd_order.h"
#include "tree.h"

namespace surefoot {
namespace {

constexpr int64_t kNodesPerTask = 64;

// Turns a leaf's points into columns. A short leaf repeats its last point.
void lay_out_leaf(const Tree& tree, const int64_t* ids, int64_t leaf) {
  const int dims = tree.dims;
  const int count = int(std::min<int64_t>(kLeafRows, tree.count - leaf * kLeafRows));
  double points[kLeafRows * (kMostTreeDims + 1)];
  double* const values = tree.leaf(leaf);
  std::copy_n(values, count * (dims + 1), points);
  for (int i = 0; i < kLeafRows; ++i) {
    const double* point = points + std::min(i, count - 1) * (dims + 1);
    for (int dim = 0; dim < dims; ++dim) values[dim * kLeafRows + i] = point[dim];
    const int32_t position = int32_t(point[dims]);
    if (i < count) tree.positions[leaf * kLeafRows + i] = position;
    tree.ids(leaf)[i] = ids[stored_row(position)];
  }
}

// Writes a child's box, from the `kCount` rows or boxes in it.
template <int kCount>
void enclose(const Tree& tree, const double* lows, const double* highs, const int64_t* ids,
             int64_t node, int child) {
  for (int dim = 0; dim < tree.dims; ++dim, lows += kCount, highs += kCount) {
    double low = lows[0], high = highs[0];
    for (int i = 1; i < kCount; ++i) low = std::min(low, lows[i]), high = std::max(high, highs[i]);
    tree.node(node)[dim * kFanout + child] = low;
    tree.node(node)[(tree.dims + dim) * kFanout + child] = high;
  }
  int64_t least = ids[0];
  for (int i = 1; i < kCount; ++i) least = std::min(least, ids[i]);
  tree.least_ids(node)[child] = least;
}

// Calls of_leaf(leaf, node, child) or of_node(node below, node, child) for each child of each node,
// level by level. A short node repeats its last child.
template <class OfLeaf, class OfNode>
void from_the_leaves(const Tree& tree, Team& team, OfLeaf of_leaf, OfNode of_node) {
  const std::vector<int64_t> starts = tree_levels(tree.count);
  for (size_t level = 0; level + 1 < starts.size(); ++level) {
    const int64_t nodes = starts[level + 1] - starts[level];
    const int64_t children = level ? starts[level] - starts[level - 1] : tree.leaf_count();
    team.run(ceil_div(nodes, kNodesPerTask), [&](int64_t task) {
      const int64_t end = std::min(nodes, (task + 1) * kNodesPerTask) * kFanout;
      for (int64_t at = task * kNodesPerTask * kFanout; at < end; ++at) {
        const int64_t node = starts[level] + at / kFanout, below = std::min(at, children - 1);
        level ? of_node(starts[level - 1] + below, node, int(at % kFanout))
              : of_leaf(below, node, int(at % kFanout));
      }
    });
  }
}

}  // namespace

std::vector<int64_t> tree_levels(int64_t rows) {
  std::vector<int64_t> starts{0};
  int64_t count = ceil_div(rows, kLeafRows);
  do {
    count = ceil_div(count, kFanout);
    starts.push_back(starts.back() + count);
  } while (count > 1);
  return starts;
}

void build_tree(const Kernel& kernel, const Stored& stored, const Tree& tree, Team& team) {
  kd_order(kernel, stored.rows, stored.measure, kLeafRows, tree.leaves, team);
  const auto of_leaf = [&](int64_t leaf, int64_t node, int child) {
    if (leaf % kFanout == child) lay_out_leaf(tree, stored.ids, leaf);
    enclose<kLeafRows>(tree, tree.leaf(leaf), tree.leaf(leaf), tree.ids(leaf), node, child);
  };
  const auto of_node = [&](int64_t below, int64_t node, int child) {
    const double* lows = tree.node(below);
    enclose<kFanout>(tree, lows, lows + tree.dims * kFanout, tree.least_ids(below), node, child);
  };
  from_the_leaves(tree, team, of_leaf, of_node);
}

void summarize(const Tree& tree, const bool* allowed, const int32_t* groups, int32_t* out,
               Team& team) {
  const auto join = [](int32_t a, int32_t b) {
    return a == kNoRows ? b : b == kNoRows || b == a ? a : kMixedGroups;
  };
  const auto of_leaf = [&](int64_t leaf, int64_t node, int child) {
    int32_t summary = kNoRows;
    const int64_t end = std::min(tree.count, (leaf + 1) * kLeafRows);
    for (int64_t i = leaf * kLeafRows; i < end && summary != (groups ? kMixedGroups : 0); ++i) {
      const int32_t row = stored_row(tree.positions[i]);
      if (!allowed || allowed[row]) summary = join(summary, groups ? groups[row] : 0);
    }
    out[node * kFanout + child] = summary;
  };
  const auto of_node = [&](int64_t below, int64_t node, int child) {
    const int32_t* const first = out + below * kFanout;
    out[node * kFanout + child] = std::accumulate(first, first + kFanout, kNoRows, join);
  };
  from_the_leaves(tree, team, of_leaf, of_node);
}

}  // namespace surefoot
