#include <algorithm>
#include <atomic>
#include <limits>
#include <memory>
#include <numeric>

#include "../kernels/inline.h"
#include "../prefetch.h"
#include "../widened.h"
#include "kd_order.h"
#include "neighbour_list.h"
#include "tree.h"

namespace surefoot {
namespace {

constexpr int64_t kAll = std::numeric_limits<int64_t>::max();
constexpr int64_t kMostQueriesPerTask = 1024, kFewestQueriesPerTask = 32;
// Fewer queries are worth a thread if they want so many neighbours (`surefoot bench sweep`, Zen 5).
constexpr int64_t kFewestNeighboursPerTask = 1024;
// Queries are put in k-d order too, so that the leaves of one are in the cache for the next. So
// many rows' leaves stay there in any order.
constexpr int64_t kCachedRows = 1 << 13;

// Under cosine, for a query that is all zeros.
template <int kCount>
uint32_t zero_vector_keys(const double*, const double*, double limit, double* out) {
  std::fill_n(out, kCount, kZeroVectorKey);
  return kZeroVectorKey <= limit ? ~0u : 0;
}

// Searches depth first, the nearest box first, on one thread.
class Traversal {
 public:
  Traversal(const Kernel& kernel, const Tree& tree, const TreeRequest& request, int64_t k)
      : found(kernel.pruning),
        tree_(tree),
        request_(request),
        k_(k),
        levels_(tree_levels(tree.count)),
        usual_(kernel.pruning.tree_keys(tree.measure, tree.dims)),
        checks_rows_(request.allowed || request.filter.groups || tree.measure == Measure::kChord) {}

  NeighbourList found;
  int64_t read = 0;

  // For a point from `kd_order`. False if it would read too many rows.
  bool search(const double* point, int64_t query) {
    point_ = point, query_ = query;
    keys_ = point[tree_.dims] < 0 ? TreeKeys{zero_vector_keys<kFanout>, zero_vector_keys<kLeafRows>}
                                  : usual_;
    worst_ = {request_.limits[query], kAll};
    found.count = sorted_ = 0;
    sort_at_ = k_;
    wasted_ = 0;
    const int64_t before = read;
    if (!visit_node(int(levels_.size()) - 2, 0)) {
      found.count = 0, read = before;
      return false;
    }
    if (found.count > sorted_) found.sort(k_);
    return true;
  }

 private:
  static uint32_t first_bits(int64_t count) { return count < 32 ? (1u << count) - 1 : ~0u; }

  bool visit_node(int level, int64_t node) {
    const int64_t first = node * kFanout, at = levels_[level] + node;
    const int64_t children = level ? levels_[level] - levels_[level - 1] : tree_.leaf_count();
    double bounds[kFanout];
    const uint32_t marks = keys_.boxes(point_, tree_.node(at), worst_.key, bounds);
    uint32_t open = marks & first_bits(std::min<int64_t>(kFanout, children - first));
    if (request_.summaries) open &= may_pass(request_.summaries + at * kFanout);
    if (!open) return true;
    const int64_t* const least_ids = tree_.least_ids(at);
    const uint32_t lowest = open & marks >> kFanout;
    for (uint32_t among = lowest ? lowest : open;; among = open) {
      const int child = nearest_of(among, bounds, least_ids);
      open ^= 1u << child;
      if (bounds[child] < worst_.key || least_ids[child] <= worst_.id) {
        if (!(level ? visit_node(level - 1, first + child) : visit_leaf(first + child)))
          return false;
        uint32_t reaching = 0;
        for (int i = 0; i < kFanout; ++i) reaching |= uint32_t(bounds[i] <= worst_.key) << i;
        open &= reaching;
      }
      if (!open) return true;
    }
  }

  uint32_t may_pass(const int32_t* summaries) const {
    const Filter& filter = request_.filter;
    uint32_t mask = 0;
    for (int i = 0; i < kFanout; ++i) {
      const bool passes = !filter.groups || summaries[i] == kMixedGroups ||
                          (summaries[i] == filter.named[query_]) == filter.inside;
      mask |= uint32_t(passes && summaries[i] != kNoRows) << i;
    }
    return mask;
  }

  // Among copies of a row, the lowest ids are the nearest.
  static int nearest_of(uint32_t open, const double* bounds, const int64_t* least_ids) {
    int child = lowest_bit(open);
    double bound = bounds[child];
    while (open &= open - 1) {
      const int other = lowest_bit(open);
      if (bounds[other] == bound && least_ids[other] < least_ids[child]) child = other;
      child += (other - child) & -int(bounds[other] < bound);
      bound = std::min(bound, bounds[other]);
    }
    return child;
  }

  bool visit_leaf(int64_t leaf) {
    double keys[kLeafRows];
    const int64_t* ids = tree_.ids(leaf);
    for (int i = 0; i < kLeafRows; i += 8) prefetch(ids + i);
    const int64_t first = leaf * kLeafRows,
                  rows = std::min<int64_t>(kLeafRows, tree_.count - first);
    uint32_t near = keys_.leaf(point_, tree_.leaf(leaf), worst_.key, keys) & first_bits(rows);
    if (near && checks_rows_) near = passing(near, tree_.positions + first, keys);
    read += rows;
    if (!near) return (wasted_ += rows) <= request_.most_rows;

    if (k_ == 1) {
      for (; near; near &= near - 1) {
        worst_ = std::min(worst_, {keys[lowest_bit(near)], ids[lowest_bit(near)]});
      }
      found.keys[0] = worst_.key, found.ids[0] = worst_.id, found.count = 1;
      return true;
    }
    found.make_room();
    double* const found_keys = found.keys.data();
    int64_t* const found_ids = found.ids.data();
    int64_t count = found.count;
    for (; near; near &= near - 1, ++count) {
      found_keys[count] = keys[lowest_bit(near)], found_ids[count] = ids[lowest_bit(near)];
    }
    found.count = count;
    if (count >= sort_at_) {
      found.sort(k_);
      worst_ = {found.keys[k_ - 1], found.ids[k_ - 1]};
      sorted_ = k_, sort_at_ = k_ + k_ / 2;
    }
    return true;
  }

  // A zero vector lies at the origin, where its key comes out lower than it is.
  uint32_t passing(uint32_t near, const int32_t* positions, double* keys) const {
    const Filter& filter = request_.filter;
    for (uint32_t rest = near; rest; rest &= rest - 1) {
      const int i = lowest_bit(rest);
      const int32_t row = stored_row(positions[i]);
      if (positions[i] < 0) keys[i] = kZeroVectorKey;
      bool passes = keys[i] <= worst_.key && (!request_.allowed || request_.allowed[row]);
      if (filter.groups) passes &= (filter.groups[row] == filter.named[query_]) == filter.inside;
      near ^= uint32_t(!passes) << i;
    }
    return near;
  }

  const Tree& tree_;
  const TreeRequest& request_;
  const int64_t k_;
  const std::vector<int64_t> levels_;
  const TreeKeys usual_;
  const bool checks_rows_;
  TreeKeys keys_{};
  const double* point_ = nullptr;
  Neighbour worst_{};
  int64_t query_ = 0, sorted_ = 0, sort_at_ = 0, wasted_ = 0;
};

// A call's queries in k-d order, cut into tasks.
class OrderedQueries {
 public:
  OrderedQueries(const Kernel& kernel, const Tree& tree, const Matrix& queries, Team& team,
                 int64_t k = 1)
      : kernel_(kernel),
        tree_(tree),
        team_(team),
        count_(queries.rows),
        points_(new double[count_ * (tree.dims + 1)]) {
    const int64_t finest = std::max<int64_t>(kLeafRows, count_ * kCachedRows / tree.count);
    kd_order(kernel, queries, tree.measure, finest, points_.get(), team);
    const int64_t fewest = std::min(kFewestQueriesPerTask, ceil_div(kFewestNeighboursPerTask, k));
    tasks = ceil_div(
        count_, std::clamp<int64_t>(count_ / (4 * team.threads()), fewest, kMostQueriesPerTask));
  }

  int64_t tasks;

  // Calls keep(task, query, neighbours) for each, until that returns false.
  // expect(query) comes a little earlier. Returns the rows read.
  template <class Expect, class Keep>
  int64_t search(const TreeRequest& request, int64_t k, bool* settled, Expect expect,
                 Keep keep) const {
    std::atomic<int64_t> read{0};
    std::atomic<bool> going{true};
    team_.run(tasks, [&](int64_t task) {
      Traversal traversal(kernel_, tree_, request, k);
      const int64_t end = part_start(count_, tasks, task + 1);
      for (int64_t i = part_start(count_, tasks, task), polled = 0; i < end && going; ++i) {
        const int64_t query = query_at(i), later = query_at(std::min(i + 2, end - 1));
        prefetch(request.limits + later), prefetch(settled + later), expect(later);
        settled[query] = traversal.search(&points_[i * (tree_.dims + 1)], query);
        if (!keep(task, query, traversal.found)) going = false;
        if (!settled[query] || traversal.read > polled + (1 << 18)) {
          if (team_.stopped()) return;
          polled = traversal.read;
        }
      }
      read += traversal.read;
    });
    return read;
  }

 private:
  int64_t query_at(int64_t i) const {
    return stored_row(int32_t(points_[i * (tree_.dims + 1) + tree_.dims]));
  }

  const Kernel& kernel_;
  const Tree& tree_;
  Team& team_;
  const int64_t count_;
  const std::unique_ptr<double[]> points_;
};

}  // namespace

void tree_nearest(const Kernel& kernel, const Tree& tree, const Matrix& queries,
                  const TreeRequest& request, int64_t k, const Table& out, bool* settled,
                  int64_t& read, Team& team) {
  const auto keep = [&](int64_t, int64_t query, const NeighbourList& found) {
    double* const keys = out.keys + query * k;
    int64_t* const ids = out.ids + query * k;
    for (int64_t i = 0; i < k; ++i) {
      keys[i] = i < found.count ? found.keys[i] : std::numeric_limits<double>::infinity();
      ids[i] = i < found.count ? found.ids[i] : -1;
    }
    return true;
  };
  const auto expect = [&](int64_t query) {
    for (int64_t i = 0; i < std::min<int64_t>(k + 7, 64); i += 8) {
      const int64_t at = query * k + std::min(i, k - 1);
      prefetch(out.keys + at), prefetch(out.ids + at);
    }
  };
  read = OrderedQueries(kernel, tree, queries, team, k).search(request, k, settled, expect, keep);
}

TreeMatches::TreeMatches(const Kernel& kernel, const Tree& tree, const Matrix& queries,
                         const TreeRequest& request, int64_t room, int64_t* counts, bool* settled,
                         int64_t& read, Team& team)
    : queries_(queries.rows) {
  constexpr size_t kPairsPerReport = 1 << 12;
  const OrderedQueries ordered(kernel, tree, queries, team);
  parts_.resize(ordered.tasks);
  std::atomic<int64_t> reported{0};
  const auto keep = [&](int64_t task, int64_t query, const NeighbourList& found) {
    Part& part = parts_[task];
    const size_t before = part.ids.size() / kPairsPerReport;
    counts[query] = found.count;
    part.queries.push_back(query);
    part.keys.insert(part.keys.end(), found.keys.begin(), found.keys.begin() + found.count);
    part.ids.insert(part.ids.end(), found.ids.begin(), found.ids.begin() + found.count);
    const size_t reports = part.ids.size() / kPairsPerReport - before;
    return !reports || (reported += int64_t(reports * kPairsPerReport)) <= room;
  };
  const auto expect = [&](int64_t query) { prefetch(counts + query); };
  read = ordered.search(request, kAll, settled, expect, keep);
  total_ = 0;
  for (const Part& part : parts_) total_ += int64_t(part.ids.size());
}

void TreeMatches::write(const int64_t* counts, const Table& out, Team& team) const {
  std::vector<int64_t> starts(queries_ + 1);
  std::partial_sum(counts, counts + queries_, starts.begin() + 1);
  team.run(int64_t(parts_.size()), [&](int64_t task) {
    const Part& part = parts_[task];
    int64_t at = 0;
    for (const int64_t query : part.queries) {
      std::copy_n(part.keys.data() + at, counts[query], out.keys + starts[query]);
      std::copy_n(part.ids.data() + at, counts[query], out.ids + starts[query]);
      at += counts[query];
    }
  });
}

}  // namespace surefoot
