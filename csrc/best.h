// Selection by (key, id).
#pragma once

#include <limits>
#include <numeric>

#include "rerank.h"
#include "widened.h"

namespace surefoot {

// The best k seen so far, trimmed whenever twice that many are held.
class Best {
 public:
  explicit Best(Wanted wanted)
      : k_(size_t(wanted.k)), limit_(wanted.limit), worst_{limit_, kNoId} {}

  int64_t k() const { return int64_t(k_); }
  double worst_key() const { return worst_.key; }

  void add(Neighbour neighbour) {
    if (worst_ < neighbour) return;
    if (!held_.capacity()) held_.reserve(std::min<size_t>(2 * k_ + 16, 128));
    held_.push_back(neighbour);
    if (held_.size() >= 2 * k_ + 16) trim();
  }

  void merge(Best& other) {
    for (const Neighbour& neighbour : other.held_) add(neighbour);
    other.release();
  }

  void finish() {
    trim();
    held_.shrink_to_fit();
  }

  // In place of `finish`. The list is then empty, and ready for another query.
  void move_to(const Table& table, int64_t query) {
    trim();
    held_.resize(k_, {std::numeric_limits<double>::infinity(), -1});
    for (size_t j = 0; j < k_; ++j) {
      table.keys[query * k_ + j] = held_[j].key;
      table.ids[query * k_ + j] = held_[j].id;
    }
    held_.clear();
    worst_ = {limit_, kNoId};
  }

  const std::vector<Neighbour>& held() const { return held_; }
  void release() { held_ = std::vector<Neighbour>(); }

 private:
  static constexpr int64_t kNoId = std::numeric_limits<int64_t>::max();

  void trim() {
    sort_neighbours(held_.data(), held_.size());
    if (held_.size() <= k_) return;
    held_.resize(k_);
    worst_ = held_.back();
  }

  size_t k_;
  double limit_;
  Neighbour worst_;
  std::vector<Neighbour> held_;
};

// Joins each query's slices, which lie `m` apart in `best`.
inline Ranked collect(std::vector<Best>& best, int64_t m, Team& team) {
  const int64_t slices = m ? int64_t(best.size()) / m : 1;
  if (slices > 1) {
    team.run(m, [&](int64_t i) {
      for (int64_t slice = 1; slice < slices; ++slice) best[i].merge(best[slice * m + i]);
      best[i].finish();
    });
  }
  Ranked out;
  for (int64_t i = 0; i < m; ++i) out.counts.push_back(int64_t(best[i].held().size()));
  const int64_t total = std::accumulate(out.counts.begin(), out.counts.end(), int64_t{0});
  out.keys.reserve(total);
  out.ids.reserve(total);
  for (int64_t i = 0; i < m; ++i) {
    for (const Neighbour& neighbour : best[i].held()) {
      out.keys.push_back(neighbour.key);
      out.ids.push_back(neighbour.id);
    }
    best[i].release();
  }
  return out;
}

}  // namespace surefoot
