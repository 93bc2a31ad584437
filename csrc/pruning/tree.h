// A k-d tree for few dimensions, with the exact formula on its leaves. It is complete, so it needs
// no links: a node's children, and the leaves under it, follow one another.
#pragma once

#include <vector>

#include "../rerank.h"
#include "../shortlist.h"
#include "../split.h"

namespace surefoot {

// Where each level's nodes begin, from the one above the leaves, and lastly their total.
std::vector<int64_t> tree_levels(int64_t rows);

struct Tree {
  int64_t count;
  int dims;
  Measure measure;
  double* leaves;      // [leaf][dims + 1][kLeafRows]: values, then ids as int64
  int32_t* positions;  // [count] each one's stored row; -1 - row for a zero vector under cosine
  double* nodes;       // [node][2 dims + 1][kFanout]: lows, highs, then least ids as int64

  int64_t leaf_count() const { return ceil_div(count, kLeafRows); }
  int leaf_size() const { return (dims + 1) * kLeafRows; }
  int node_size() const { return (2 * dims + 1) * kFanout; }
  double* leaf(int64_t i) const { return leaves + i * leaf_size(); }
  double* node(int64_t i) const { return nodes + i * node_size(); }
  int64_t* ids(int64_t i) const { return reinterpret_cast<int64_t*>(leaf(i) + dims * kLeafRows); }
  int64_t* least_ids(int64_t i) const {
    return reinterpret_cast<int64_t*>(node(i) + 2 * dims * kFanout);
  }
};

void build_tree(const Kernel&, const Stored&, const Tree& out, Team&);

// surefoot._protocols.pruning.TreeRequest describes it. Here a filter's groups are in stored order.
struct TreeRequest {
  const double* limits;  // one per query
  int64_t most_rows;
  const bool* allowed;
  Filter filter;
  const int32_t* summaries = nullptr;  // from `summarize`, for the same mask and groups
};

// Writes for each child, [node][kFanout], the one group of its allowed rows, or one of these.
// Without groups, all rows are in group 0.
constexpr int32_t kNoRows = -2, kMixedGroups = -3;
void summarize(const Tree&, const bool* allowed, const int32_t* groups, int32_t* out, Team&);

// These two write whether each query is `settled`, and add up the rows that those `read`.
void tree_nearest(const Kernel&, const Tree&, const Matrix& queries, const TreeRequest&, int64_t k,
                  const Table& out, bool* settled, int64_t& read, Team&);

class TreeMatches {
 public:
  // It stops early once there are more than `room` pairs.
  TreeMatches(const Kernel&, const Tree&, const Matrix& queries, const TreeRequest&, int64_t room,
              int64_t* counts, bool* settled, int64_t& read, Team&);

  int64_t total() const { return total_; }
  // One query after another, each nearest first.
  void write(const int64_t* counts, const Table& out, Team&) const;

 private:
  struct Part {
    std::vector<int64_t> queries, ids;
    std::vector<double> keys;
  };
  int64_t queries_, total_;
  std::vector<Part> parts_;
};

}  // namespace surefoot
