#include "kd_order.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>
#include <vector>

#include "../split.h"

namespace surefoot {
namespace {

constexpr int64_t kPointsPerTask = 1 << 13, kWorthThreads = 1 << 17;
// A longer span takes its pivot from a sample, which nearly halves the passes over it.
constexpr int64_t kWorthASample = 1024;
constexpr int kMostSampled = 255, kSampledForExtents = 16;

struct Span {
  int64_t first, count;
};

template <int kDims>
class Sorter {
 public:
  struct Point {
    double at[kDims + 1];
  };

  Sorter(double* points, Span span)
      : points_(reinterpret_cast<Point*>(points)), state_(uint64_t(span.first + span.count)) {}

  // Returns how many points go to the lower side: the most that fill a complete subtree.
  int64_t split(Span span, Team* team = nullptr) {
    int64_t lower = kLeafRows;
    while (2 * lower < span.count) lower *= 2;
    Point* const first = points_ + span.first;
    select(first, span.count, lower, widest(first, span.count), team);
    return lower;
  }

  void sort(Span span, int64_t finest, Team& team) {
    if (span.count <= finest || (span.count > kPointsPerTask && team.stopped())) return;
    const int64_t lower = split(span);
    sort({span.first, lower}, finest, team);
    sort({span.first + lower, span.count - lower}, finest, team);
  }

 private:
  int64_t random(int64_t below) {
    state_ = state_ * 6364136223846793005u + 1442695040888963407u;
    return int64_t((state_ >> 32) * uint64_t(below) >> 32);
  }

  // Of a sample, which an outlier rarely joins. Copies of one point are split by their positions.
  int widest(const Point* points, int64_t count) {
    const int sampled = count < kWorthASample ? kSampledForExtents : kMostSampled;
    const int dim = widest_of(sampled, [&](int64_t) { return points + random(count); });
    return dim < kDims ? dim : widest_of(count, [&](int64_t i) { return points + i; });
  }

  template <class PointAt>
  static int widest_of(int64_t count, PointAt point_at) {
    Point low = *point_at(0), high = low;
    for (int64_t i = 1; i < count; ++i) {
      const Point& point = *point_at(i);
      for (int dim = 0; dim < kDims; ++dim) {
        low.at[dim] = std::min(low.at[dim], point.at[dim]);
        high.at[dim] = std::max(high.at[dim], point.at[dim]);
      }
    }
    int best = kDims;
    double extent = 0;
    for (int dim = 0; dim < kDims; ++dim) {
      best = high.at[dim] - low.at[dim] > extent ? dim : best;
      extent = std::max(extent, high.at[dim] - low.at[dim]);
    }
    return best;
  }

  // A value near the nth. It errs toward the middle, so that the side with the nth is the shorter.
  double pivot(const Point* points, int64_t count, int64_t nth, int dim) {
    if (count < kWorthASample) {
      const double a = points[random(count)].at[dim], b = points[random(count)].at[dim];
      const double c = points[random(count)].at[dim];
      if (4 * nth < count) return std::min({a, b, c});
      if (4 * nth > 3 * count) return std::max({a, b, c});
      return std::max(std::min(a, b), std::min(std::max(a, b), c));
    }
    double sample[kMostSampled];
    const int size = int(std::min<int64_t>(kMostSampled, count / 64));
    for (int i = 0; i < size; ++i) sample[i] = points[random(count)].at[dim];
    const double share = double(nth) / double(count);
    const int place = int((share + (1 - 2 * share) / size) * size);
    std::nth_element(sample, sample + place, sample + size);
    return sample[place];
  }

  // Without a branch on the values, which would be mispredicted half the time: the misplaced points
  // of a block at each end are listed first, and then swapped in pairs.
  template <class IsLower>
  static int64_t partition(Point* const points, int64_t count, int dim, IsLower is_lower) {
    constexpr int kBlock = 128;
    uint8_t left[kBlock], right[kBlock];
    Point *low = points, *high = points + count;  // those outside are in place
    int lefts = 0, rights = 0, left_size = 0, right_size = 0, left_done = 0, right_done = 0;
    while (const int64_t unread = high - low - left_size - right_size) {
      const int64_t share = left_size || right_size ? unread : unread / 2;
      if (!left_size) {
        left_size = int(std::min<int64_t>(kBlock, share)), lefts = left_done = 0;
        for (int i = 0; i < left_size; ++i) {
          left[lefts] = uint8_t(i), lefts += !is_lower(low[i].at[dim]);
        }
      }
      if (!right_size) {
        right_size = int(std::min<int64_t>(kBlock, high - low - left_size)),
        rights = right_done = 0;
        for (int i = 0; i < right_size; ++i) {
          right[rights] = uint8_t(i), rights += is_lower(high[-1 - i].at[dim]);
        }
      }
      for (int pairs = std::min(lefts - left_done, rights - right_done); pairs; --pairs) {
        std::swap(low[left[left_done++]], high[-1 - right[right_done++]]);
      }
      if (left_done == lefts) low += left_size, left_size = 0;
      if (right_done == rights) high -= right_size, right_size = 0;
    }
    // What is left is one block, whose misplaced points go to its far end.
    while (lefts > left_done) std::swap(low[left[--lefts]], *--high);
    if (left_size) return high - points;
    while (rights > right_done) std::swap(high[-1 - right[--rights]], *low++);
    return low - points;
  }

  // Each thread partitions a part. Then the points that lie on the wrong side of the whole's border
  // are swapped in pairs.
  template <class IsLower>
  static int64_t partition(Point* const points, int64_t count, int dim, IsLower is_lower,
                           Team* team) {
    if (!team || count < kWorthThreads) return partition(points, count, dim, is_lower);
    const int parts = team->threads();
    const auto start = [&](int64_t part) { return part_start(count, parts, part); };
    std::vector<int64_t> lowers(parts);
    team->run(parts, [&](int64_t i) {
      lowers[i] = partition(points + start(i), start(i + 1) - start(i), dim, is_lower);
    });
    const int64_t border = std::accumulate(lowers.begin(), lowers.end(), int64_t(0));
    std::vector<Span> early, late;
    for (int i = 0; i < parts; ++i) {
      const int64_t middle = start(i) + lowers[i], first = std::max(start(i), border);
      if (const int64_t end = std::min(start(i + 1), border); middle < end) {
        early.push_back({middle, end - middle});
      }
      if (first < middle) late.push_back({first, middle - first});
    }
    std::vector<std::pair<Span, int64_t>> swaps;
    while (!early.empty()) {
      Span &a = early.back(), &b = late.back();
      const int64_t size = std::min({a.count, b.count, kPointsPerTask});
      a.count -= size, b.count -= size;
      swaps.push_back({{a.first + a.count, size}, b.first + b.count});
      if (!a.count) early.pop_back();
      if (!b.count) late.pop_back();
    }
    team->run(int64_t(swaps.size()), [&](int64_t i) {
      const auto [span, other] = swaps[i];
      std::swap_ranges(points + span.first, points + span.first + span.count, points + other);
    });
    return border;
  }

  // Afterwards none of the first `nth` points is above any of the others.
  void select(Point* points, int64_t count, int64_t nth, int dim, Team* team) {
    while (0 < nth && nth < count) {
      const double value = pivot(points, count, nth, dim);
      int64_t lower = partition(points, count, dim, [=](double x) { return x < value; }, team);
      if (!lower) {
        lower = partition(points, count, dim, [=](double x) { return !(x > value); }, team);
        if (nth <= lower) return;
      }
      if (nth < lower) {
        count = lower;
      } else {
        points += lower, count -= lower, nth -= lower;
      }
    }
  }

  Point* const points_;
  uint64_t state_;
};

template <int kDims = kMostTreeDims>
void order(const Kernel& kernel, const Matrix& rows, bool unit, int64_t finest, double* points,
           Team& team) {
  if constexpr (kDims > 1) {
    if (rows.dims < kDims) return order<kDims - 1>(kernel, rows, unit, finest, points, team);
  }
  team.run(ceil_div(rows.rows, kPointsPerTask), [&](int64_t task) {
    double values[kPartials];
    const int64_t end = std::min(rows.rows, (task + 1) * kPointsPerTask);
    for (int64_t row = task * kPointsPerTask; row < end; ++row) {
      double* const point = points + row * (kDims + 1);
      point[kDims] = double(kernel.load(rows, row, unit, values) ? row : -1 - row);
      std::copy_n(values, kDims, point);
    }
  });
  // The top levels go one at a time, until there are spans enough to keep all threads busy.
  const int64_t longest = std::max({finest, kPointsPerTask, rows.rows / (8 * team.threads())});
  std::vector<Span> spans{{0, rows.rows}};
  while (spans[0].count > longest) {
    const size_t before = spans.size();
    spans.resize(2 * before);
    const auto split = [&](int64_t i, Team* helpers) {
      const Span span = spans[i];
      if (span.count <= longest) return;
      spans[i].count = Sorter<kDims>(points, span).split(span, helpers);
      spans[before + i] = {span.first + spans[i].count, span.count - spans[i].count};
    };
    // While these would leave most threads idle, all threads share each span.
    if (spans[0].count >= kWorthThreads && spans[0].count * team.threads() > 2 * rows.rows) {
      for (size_t i = 0; i < before; ++i) split(int64_t(i), &team);
    } else {
      team.run(int64_t(before), [&](int64_t i) { split(i, nullptr); });
    }
  }
  team.run(int64_t(spans.size()),
           [&](int64_t i) { Sorter<kDims>(points, spans[i]).sort(spans[i], finest, team); });
}

}  // namespace

void kd_order(const Kernel& kernel, const Matrix& rows, Measure measure, int64_t finest,
              double* points, Team& team) {
  order(kernel, rows, measure == Measure::kChord, finest, points, team);
}

}  // namespace surefoot
