// The rows that a scan has found for each query, under a running threshold.
#pragma once

#include <algorithm>
#include <functional>
#include <limits>

#include "shortlist.h"

namespace surefoot {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kLowest = std::numeric_limits<float>::lowest();

// One query's candidates from one slice of the rows.
class CandidateList {
 public:
  std::vector<Candidate> candidates;
  std::vector<float> lower_bounds;  // the best; up to kMostInHeap, a heap once there are k
  float threshold = kLowest;        // infinite once the list has overflowed

  void add(Candidate candidate, float lower_bound, const Request& request) {
    if (candidates.size() == candidates.capacity()) {
      prune(request);
      if (threshold == kInfinity) return;
      candidates.reserve(std::max<size_t>(2 * candidates.size(), 4 * request.k + kTileRows));
    }
    candidates.push_back(candidate);
    add_lower_bound(lower_bound, size_t(request.k));
  }

  void merge(CandidateList& other, const Request& request) {
    threshold = std::max(threshold, other.threshold);
    for (float lower_bound : other.lower_bounds) add_lower_bound(lower_bound, size_t(request.k));
    candidates.insert(candidates.end(), other.candidates.begin(), other.candidates.end());
    other = {};
  }

  void prune(const Request& request) {
    if (size_t(request.k) > kMostInHeap) raise_threshold(size_t(request.k));
    size_t kept = 0;
    for (const Candidate each : candidates) {
      candidates[kept] = each;
      kept += !(each.upper_bound < threshold);
    }
    candidates.resize(kept);
    if (int64_t(candidates.size()) > request.capacity) {
      threshold = kInfinity;
      candidates = std::vector<Candidate>();
    }
  }

 private:
  // For more neighbours, sifting each lower bound through a heap costs more than the rows that a
  // late threshold lets in (cpu-headline, and `surefoot bench sweep`, on a Zen 5).
  static constexpr size_t kMostInHeap = 48;

  // To a value that k lower bounds reach, and hardly more. Those that are not above it are dropped.
  void raise_threshold(size_t k) {
    if (lower_bounds.size() < k) return;
    float low = lower_bounds[0], high = low;
    for (float each : lower_bounds) low = std::min(low, each), high = std::max(high, each);
    for (size_t reached = lower_bounds.size(); reached > k + k / 64;) {
      const float middle = low / 2 + high / 2;
      if (!(low < middle && middle < high)) break;
      uint32_t reaching = 0;
      for (float each : lower_bounds) reaching += each >= middle;
      reached = reaching < k ? reached : reaching;
      (reaching < k ? high : low) = middle;
    }
    threshold = std::max(threshold, low);
    size_t kept = 0;
    for (const float each : lower_bounds) lower_bounds[kept] = each, kept += each > threshold;
    lower_bounds.resize(kept);
  }

  void add_lower_bound(float lower_bound, size_t k) {
    if (lower_bound <= threshold || k == 0) return;
    if (k > kMostInHeap) {
      lower_bounds.push_back(lower_bound);
      if (lower_bounds.size() >= k + k / 2) raise_threshold(k);
      return;
    }
    if (lower_bounds.size() < k) {
      lower_bounds.push_back(lower_bound);
      if (lower_bounds.size() < k) return;
      std::make_heap(lower_bounds.begin(), lower_bounds.end(), std::greater<float>());
    } else {
      size_t hole = 0;
      for (size_t child = 1; child < k; child = 2 * hole + 1) {
        child += lower_bounds[std::min(child + 1, k - 1)] < lower_bounds[child];
        if (lower_bound <= lower_bounds[child]) break;
        lower_bounds[hole] = lower_bounds[child];
        hole = child;
      }
      lower_bounds[hole] = lower_bound;
    }
    threshold = std::max(threshold, lower_bounds[0]);
  }
};

// Joins each query's slices, which lie `m` apart in `lists`. `order` has each position's row.
inline Shortlist gather(std::vector<CandidateList>& lists, int64_t m, const int32_t* order,
                        const Request& request) {
  const int64_t slices = m ? int64_t(lists.size()) / m : 1;
  Shortlist out;
  int64_t total = 0;
  for (int64_t i = 0; i < m; ++i) {
    for (int64_t slice = 1; slice < slices; ++slice) {
      lists[i].merge(lists[slice * m + i], request);
    }
    if (slices > 1) lists[i].prune(request);
    out.starts.push_back(total);
    out.counts.push_back(int64_t(lists[i].candidates.size()));
    out.thresholds.push_back(lists[i].threshold == kLowest ? -kInfinity : lists[i].threshold);
    total += out.counts.back();
  }
  out.rows.reserve(total);
  out.upper_bounds.reserve(total);
  for (int64_t i = 0; i < m; ++i) {
    for (const Candidate candidate : lists[i].candidates) {
      out.rows.push_back(order[candidate.position]);
      out.upper_bounds.push_back(candidate.upper_bound);
    }
    lists[i] = {};
  }
  return out;
}

}  // namespace surefoot
