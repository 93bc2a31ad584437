// One query's neighbours so far. In few dimensions sorting them costs more than their keys do, so
// it is done by counting, which has no branch to mispredict.
#pragma once

#include <algorithm>
#include <vector>

#include "../kernel.h"
#include "../sort.h"

namespace surefoot {

class NeighbourList {
 public:
  explicit NeighbourList(const PruningKernel& kernel) : kernel_(kernel) { grow(); }

  int64_t count = 0;
  std::vector<double> keys;
  std::vector<int64_t> ids;

  // For a leaf's rows.
  void make_room() {
    if (count + kLeafRows + kPartials > int64_t(keys.size())) grow();
  }

  // Leaves the best k, sorted by (key, id).
  void sort(int64_t k) {
    if (count > kMostCounted) {
      sort_as_pairs(k);
    } else if (count > 1) {
      sort_by_counting(keys.data(), ids.data(), int(count), other_keys_.data(), other_ids_.data());
      keys.swap(other_keys_), ids.swap(other_ids_);
    }
    count = std::min(count, k);
  }

 private:
  // Counting takes the square of the length.
  static constexpr int kMostCounted = 96;

  void grow() {
    const size_t size = std::max<size_t>(256, 2 * keys.size());
    keys.resize(size), ids.resize(size), other_keys_.resize(size), other_ids_.resize(size);
  }

  void sort_by_counting(const double* from_keys, const int64_t* from_ids, int size, double* to_keys,
                        int64_t* to_ids) const {
    int64_t ranks[kMostCounted], sum = 0;
    kernel_.ranks(from_keys, size, ranks);
    for (int i = 0; i < size; ++i) {
      to_keys[ranks[i]] = from_keys[i], to_ids[ranks[i]] = from_ids[i];
      sum += ranks[i];
    }
    if (2 * sum == size * (size - 1)) return;
    // Equal keys have the same rank, and are inserted after it by id.
    uint8_t taken[kMostCounted] = {};
    for (int i = 0; i < size; ++i) {
      int64_t at = ranks[i] + taken[ranks[i]]++;
      to_keys[at] = from_keys[i];
      for (; at > ranks[i] && to_ids[at - 1] > from_ids[i]; --at) to_ids[at] = to_ids[at - 1];
      to_ids[at] = from_ids[i];
    }
  }

  void sort_as_pairs(int64_t k) {
    pairs_.resize(count);
    for (int64_t i = 0; i < count; ++i) pairs_[i] = {keys[i], ids[i]};
    sort_neighbours(pairs_.data(), pairs_.size());
    for (int64_t i = 0; i < std::min(k, count); ++i) keys[i] = pairs_[i].key, ids[i] = pairs_[i].id;
  }

  const PruningKernel& kernel_;
  std::vector<double> other_keys_;
  std::vector<int64_t> other_ids_;
  std::vector<Neighbour> pairs_;
};

}  // namespace surefoot
