// Keys between binary rows, and the selection by (key, id).
#pragma once

#include <algorithm>
#include <atomic>
#include <limits>
#include <vector>

#include "search.h"

namespace surefoot::bits {

// The formula. Both keys rise with `differing`, and Jaccard's falls with `either`.
inline double key_of(Measure measure, int64_t differing, int64_t either) {
  if (measure == Measure::kHamming || !differing) return double(differing);
  return double(differing) / double(either);
}

// From the bits that are set in a query, in a row, and in both.
inline double key_of(Measure measure, int64_t query, int64_t row, int64_t common) {
  return key_of(measure, query + row - 2 * common, query + row - common);
}

// One query's best rows so far. Once there are k they form a heap, with the worst on top.
class Nearest {
 public:
  struct Row {
    double key;
    int64_t id;

    bool operator<(const Row& other) const {
      return key < other.key || (key == other.key && id < other.id);
    }
  };

  Nearest(int64_t k, double limit) : k_(size_t(k)), worst_{limit, kNoId} {}

  // Only a row that comes before this one is wanted.
  const Row& worst() const { return worst_; }
  int64_t size() const { return int64_t(held_.size()); }

  // For a caller that knows of k rows with keys up to this one.
  void limit(double key) { worst_ = std::min(worst_, Row{key, kNoId}); }

  void add(Row row) {
    if (worst_ < row) return;
    if (held_.size() == k_) {
      std::pop_heap(held_.begin(), held_.end());
      held_.back() = row;
      std::push_heap(held_.begin(), held_.end());
    } else {
      if (held_.empty()) held_.reserve(std::min<size_t>(k_, 32));
      held_.push_back(row);
      if (held_.size() < k_) return;
      std::make_heap(held_.begin(), held_.end());
    }
    worst_ = std::min(worst_, held_.front());
  }

  std::vector<Row>& held() { return held_; }

 private:
  static constexpr int64_t kNoId = std::numeric_limits<int64_t>::max();

  size_t k_;
  Row worst_;
  std::vector<Row> held_;
};

// A `Nearest` for each query in each slice of the rows.
class Selection {
 public:
  Selection(const Request& request, int64_t queries, int64_t slices);

  Nearest& of(int64_t query, int64_t slice) { return nearest_[slice * queries_ + query]; }

  // Counts rows that were added against the request's room.
  void count(int64_t added) {
    if (added && request_.room >= 0 && (held_ += added) > request_.room) throw NoRoom{};
  }

  Found finish(Team&);

 private:
  const Request& request_;
  const int64_t queries_, slices_;
  std::vector<Nearest> nearest_;
  std::atomic<int64_t> held_{0};
};

}  // namespace surefoot::bits
