#include "rerank.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <memory>
#include <numeric>

#include "prefetch.h"
#include "split.h"

namespace surefoot {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kZeroVectorKey = 2;  // cosine distance 1
// Fewer values than this are compared before another thread would wake.
constexpr int64_t kValuesPerTask = 1 << 16;
// compare_all keeps a block of rows in the first-level cache, and of queries in the second.
constexpr int64_t kRowBlockValues = 2048, kQueryBlockValues = 1 << 15;
// pair_keys widens every row beforehand only up to this many values, which fit in a cache.
constexpr int64_t kMostWidenedValues = 1 << 20;
// Its tasks are longer, as it follows another library's search, whose threads still spin.
constexpr int64_t kValuesPerPairTask = 1 << 20;

struct Neighbour {
  double key;
  int64_t id;

  bool operator<(const Neighbour& other) const {
    return key < other.key || (key == other.key && id < other.id);
  }
};

// The best k seen so far, trimmed whenever twice that many are held.
class Best {
 public:
  explicit Best(Wanted wanted)
      : k_(size_t(wanted.k)), worst_{wanted.limit, std::numeric_limits<int64_t>::max()} {}

  double worst_key() const { return worst_.key; }

  void add(Neighbour neighbour) {
    if (worst_ < neighbour) return;
    if (held_.empty()) held_.reserve(std::min<size_t>(2 * k_ + 16, 64));
    held_.push_back(neighbour);
    if (held_.size() >= 2 * k_ + 16) trim();
  }

  void merge(Best& other) {
    for (const Neighbour& neighbour : other.held_) add(neighbour);
    other.release();
  }

  void finish() {
    trim();
    std::sort(held_.begin(), held_.end());
    held_.shrink_to_fit();
  }

  const std::vector<Neighbour>& held() const { return held_; }
  void release() { held_ = std::vector<Neighbour>(); }

 private:
  void trim() {
    if (held_.size() <= k_) return;
    std::nth_element(held_.begin(), held_.begin() + (k_ - 1), held_.end());
    held_.resize(k_);
    worst_ = held_.back();
  }

  size_t k_;
  Neighbour worst_;
  std::vector<Neighbour> held_;
};

// Joins each query's slices, which lie `m` apart in `best`.
Ranked collect(std::vector<Best>& best, int64_t m, Team& team) {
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

// A matrix's rows as the formula reads them. They are widened at each use, unless they already
// have that form, or are used so often that widening them all once is quicker.
class WidenedRows {
 public:
  WidenedRows(const Kernel& kernel, const Matrix& matrix, bool unit, int64_t uses)
      : kernel_(kernel), matrix_(matrix), unit_(unit) {
    const int64_t padded = matrix.padded();
    if (!unit && matrix.element == Element::kF64 && matrix.dim_stride == 8 &&
        matrix.dims == padded && (uintptr_t(matrix.data) | uintptr_t(matrix.row_stride)) % 8 == 0) {
      ready_ = reinterpret_cast<const double*>(matrix.data);
      stride_ = matrix.row_stride / 8;
    } else if (uses >= 2 * matrix.rows && matrix.rows * padded <= kMostWidenedValues) {
      values_.reset(new double[matrix.rows * padded]);
      zero_.resize(matrix.rows);
      for (int64_t i = 0; i < matrix.rows; ++i) zero_[i] = !load(i, &values_[i * padded]);
      ready_ = values_.get();
      stride_ = padded;
    }
  }

  // Null for a row that has no direction, if the rows are to have length 1.
  const double* at(int64_t row, double* scratch) const {
    if (!ready_) return load(row, scratch) ? scratch : nullptr;
    return unit_ && zero_[row] ? nullptr : ready_ + row * stride_;
  }

 private:
  // A row whose length overflows is divided down to zeros.
  bool load(int64_t row, double* out) const {
    return kernel_.load(matrix_, row, unit_, out) &&
           (!unit_ || std::any_of(out, out + matrix_.dims, [](double x) { return x != 0; }));
  }

  const Kernel& kernel_;
  const Matrix& matrix_;
  const bool unit_;
  std::unique_ptr<double[]> values_;
  std::vector<char> zero_;
  const double* ready_ = nullptr;
  int64_t stride_ = 0;
};

void sort_by_key(double* keys, int64_t* rows, int64_t count, std::vector<Neighbour>& scratch) {
  scratch.resize(count);
  for (int64_t i = 0; i < count; ++i) scratch[i] = {keys[i], rows[i]};
  std::stable_sort(scratch.begin(), scratch.end(),
                   [](const Neighbour& a, const Neighbour& b) { return a.key < b.key; });
  for (int64_t i = 0; i < count; ++i) {
    keys[i] = scratch[i].key;
    rows[i] = scratch[i].id;
  }
}

}  // namespace

Ranked rerank(const Kernel& kernel, const Stored& stored, const Matrix& queries,
              const Listed& listed, Wanted wanted, Team& team) {
  constexpr int64_t kAhead = 4;
  const int64_t m = queries.rows, padded = queries.padded();
  const bool unit = stored.measure == Measure::kChord;
  const int64_t values = std::accumulate(listed.counts, listed.counts + m, m) * padded;
  const int64_t tasks = std::min(m, ceil_div(values, kValuesPerTask));
  std::vector<Best> best(m, Best(wanted));
  std::vector<double> lowest(m);
  team.run(tasks, [&](int64_t task) {
    std::vector<double> query(padded), row(padded);
    for (int64_t i = part_start(m, tasks, task); i < part_start(m, tasks, task + 1); ++i) {
      const bool nonzero = kernel.load(queries, i, unit, query.data());
      const int64_t end = listed.starts[i] + listed.counts[i];
      double least = kInfinity;
      for (int64_t at = listed.starts[i]; at < end; ++at) {
        if (at % 1024 == 1023 && team.stopped()) return;
        if (at + kAhead < end) {
          prefetch_row(stored.rows, listed.rows[at + kAhead]);
          prefetch(stored.ids + listed.rows[at + kAhead]);
        }
        double key = kZeroVectorKey;
        if (kernel.load(stored.rows, listed.rows[at], unit, row.data()) && nonzero) {
          kernel.keys(stored.measure, query.data(), row.data(), 1, padded, &key);
        }
        const double implied_offset = listed.gains[i] * key + listed.upper_bounds[at];
        // A NaN stays, to be seen as a fault.
        if (implied_offset < least || implied_offset != implied_offset) least = implied_offset;
        best[i].add({key, stored.ids[listed.rows[at]]});
      }
      best[i].finish();
      lowest[i] = least;
    }
  });
  Ranked out = collect(best, m, team);
  out.lowest = std::move(lowest);
  return out;
}

Ranked compare_all(const Kernel& kernel, const Stored& stored, const Matrix& queries,
                   const int64_t* rows, int64_t count, Wanted wanted, Team& team) {
  const int64_t m = queries.rows, padded = queries.padded();
  const bool unit = stored.measure == Measure::kChord;
  const int64_t block = std::clamp<int64_t>(kRowBlockValues / padded, 1, 128);
  const int64_t most = std::clamp<int64_t>(kQueryBlockValues / padded, 1, 128);
  const int threads =
      int(std::clamp<int64_t>(m * count / ceil_div(kValuesPerTask, padded), 1, team.threads()));
  const Split split(m, 4, most, count / (2 * std::min(wanted.k, int64_t{1} << 16)), threads);
  // A block of such rows widens as one long row, which matters when rows are short.
  const bool seamless = !rows && !unit && stored.rows.dims == padded &&
                        stored.rows.row_stride == padded * stored.rows.dim_stride;
  std::vector<Best> best(m * split.slices, Best(wanted));
  team.run(split.tasks(), [&](int64_t task) {
    const int64_t slice = task / split.blocks;
    const int64_t first = part_start(m, split.blocks, task % split.blocks);
    const int64_t size = part_start(m, split.blocks, task % split.blocks + 1) - first;
    std::vector<double> query_values(size * padded), row_values(block * padded), keys(block);
    std::vector<char> query_nonzero(size), row_nonzero(block);
    std::vector<int64_t> ids(block);
    Best* mine = best.data() + slice * m + first;
    for (int64_t i = 0; i < size; ++i) {
      query_nonzero[i] = kernel.load(queries, first + i, unit, &query_values[i * padded]);
    }
    const int64_t end = part_start(count, split.slices, slice + 1);
    for (int64_t at = part_start(count, split.slices, slice); at < end; at += block) {
      if (team.stopped()) return;
      const int here = int(std::min(block, end - at));
      if (seamless) {
        Matrix joined = stored.rows;
        joined.dims *= here;
        kernel.load(joined, at, false, row_values.data());
        std::copy_n(stored.ids + at, here, ids.begin());
      }
      for (int j = 0; j < here && !seamless; ++j) {
        const int64_t row = rows ? rows[at + j] : at + j;
        row_nonzero[j] = kernel.load(stored.rows, row, unit, &row_values[j * padded]);
        ids[j] = stored.ids[row];
      }
      for (int64_t i = 0; i < size; ++i) {
        if (query_nonzero[i]) {
          kernel.keys(stored.measure, &query_values[i * padded], row_values.data(), here, padded,
                      keys.data());
        }
        for (int j = 0; j < here; ++j) {
          const double key =
              !unit || (query_nonzero[i] && row_nonzero[j]) ? keys[j] : kZeroVectorKey;
          if (key <= mine[i].worst_key()) mine[i].add({key, ids[j]});
        }
      }
    }
    if (split.slices == 1) {
      for (int64_t i = 0; i < size && !team.stopped(); ++i) mine[i].finish();
    }
  });
  return collect(best, m, team);
}

bool pair_keys(const Kernel& kernel, const Matrix& rows, Measure measure, const Matrix& queries,
               const Pairs& pairs, bool sort, Team& team) {
  constexpr int kMostRows = 16;
  const int64_t m = queries.rows, padded = queries.padded(), count = pairs.offsets[m];
  const int64_t block = std::clamp<int64_t>(kRowBlockValues / padded, 2, kMostRows);
  const bool unit = measure == Measure::kChord, cached = rows.rows * padded <= kValuesPerTask;
  const WidenedRows wide_rows(kernel, rows, unit, count), wide_queries(kernel, queries, unit, 0);
  const int64_t tasks = std::min(m, ceil_div(count * padded, kValuesPerPairTask));
  std::atomic<bool> all_finite{true};
  team.run(tasks, [&](int64_t task) {
    std::vector<double> query_values(padded), row_values(block * padded);
    std::vector<Neighbour> scratch;
    const double* addresses[kMostRows];
    const int64_t last = part_start(m, tasks, task + 1);
    for (int64_t i = part_start(m, tasks, task); i < last; ++i) {
      const int64_t listed = pairs.offsets[i + 1] - pairs.offsets[i];
      if (!listed) continue;
      if (listed * padded > kValuesPerTask && team.stopped()) return;
      int64_t* const ids = pairs.rows + pairs.offsets[i];
      double* const keys = pairs.keys + pairs.offsets[i];
      const double* query = wide_queries.at(i, query_values.data());
      if (!query) std::fill_n(keys, listed, kZeroVectorKey);
      for (int64_t at = 0; query && at < listed; at += block) {
        const int here = int(std::min(block, listed - at));
        for (int j = 0; j < here && !cached; ++j) prefetch_row(rows, ids[at + j]);
        unsigned zeros = 0;
        for (int j = 0; j < here; ++j) {
          const double* row = wide_rows.at(ids[at + j], &row_values[j * padded]);
          addresses[j] = row ? row : query;
          zeros |= unsigned(!row) << j;
        }
        kernel.scattered_keys(measure, query, addresses, here, padded, keys + at);
        for (int j = 0; zeros >> j; ++j) {
          if (zeros >> j & 1) keys[at + j] = kZeroVectorKey;
        }
      }
      // NaN fails each comparison, so keys that pass are finite if the two at the ends are.
      bool sorted = true;
      for (int64_t j = 1; j < listed; ++j) sorted &= keys[j - 1] <= keys[j];
      if (sorted && std::isfinite(keys[0]) && std::isfinite(keys[listed - 1])) continue;
      if (!std::all_of(keys, keys + listed, [](double key) { return std::isfinite(key); })) {
        all_finite = false;
      } else if (sort) {
        sort_by_key(keys, ids, listed, scratch);
      }
    }
  });
  return all_finite;
}

}  // namespace surefoot
