#include "rerank.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <memory>
#include <numeric>
#include <stdexcept>

#include "best.h"
#include "prefetch.h"
#include "split.h"
#include "widened.h"

namespace surefoot {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
// Fewer values than this are compared before another thread would wake.
constexpr int64_t kValuesPerTask = 1 << 16;
// compare_all keeps a block of rows in the first-level cache, and of queries in the second.
constexpr int64_t kRowBlockValues = 2048, kQueryBlockValues = 1 << 15;
// From so many queries on, short rows are worth turning into strips, which the second level holds.
constexpr int64_t kQueriesWorthStrips = 4, kMostStripDims = 128;
constexpr int64_t kStripValues = 1 << 15, kMostStripRows = 2048;
// Among so few rows, finding the nearest takes less than keeping a list for each query would.
constexpr int64_t kFewRows = 64;
// pair_keys' tasks are longer, as it follows another library's search, whose threads still spin.
constexpr int64_t kValuesPerPairTask = 1 << 20;

// `size` queries from `first` on, against `count` listed rows from `start` on.
struct Block {
  int64_t first, size, start, count;
};

Split split_block(int64_t queries, int64_t rows, int64_t padded, Wanted wanted, int threads) {
  const int64_t most = std::clamp<int64_t>(kQueryBlockValues / padded, 1, 128);
  return Split(queries, 4, most, rows / (2 * std::min(wanted.k, int64_t{1} << 16)), threads);
}

Block block_of(const Split& split, int64_t task, int64_t queries, int64_t rows) {
  const int64_t block = task % split.blocks, slice = task / split.blocks;
  const int64_t first = part_start(queries, split.blocks, block);
  const int64_t start = part_start(rows, split.slices, slice);
  return {first, part_start(queries, split.blocks, block + 1) - first, start,
          part_start(rows, split.slices, slice + 1) - start};
}

// Applies the formula to whole blocks, on one thread.
class Comparer {
 public:
  Comparer(const Kernel& kernel, const Stored& stored, const Matrix& queries, Team& team)
      : kernel_(kernel),
        stored_(stored),
        queries_(queries),
        team_(team),
        padded_(queries.padded()),
        step_(std::clamp<int64_t>(kRowBlockValues / padded_, 1, 128)),
        unit_(stored.measure == Measure::kChord),
        row_values_(step_ * padded_),
        keys_(step_),
        ids_(step_),
        row_nonzero_(step_) {}

  // Adds to each query's list, and with `finish` completes it. Null `rows` lists the stored rows.
  template <class Position>
  void compare(const Block& block, const Position* rows, Best* best, bool finish) {
    query_values_.resize(block.size * padded_);
    query_nonzero_.resize(block.size);
    for (int64_t i = 0; i < block.size; ++i) {
      query_nonzero_[i] =
          kernel_.load(queries_, block.first + i, unit_, &query_values_[i * padded_]);
    }
    const int64_t end = block.start + block.count;
    const bool in_strips = block.size >= kQueriesWorthStrips && queries_.dims <= kMostStripDims;
    const int64_t step = in_strips ? std::min(kStripValues / queries_.dims, kMostStripRows) : step_;
    for (int64_t at = block.start; at < end; at += step) {
      if (team_.stopped()) return;
      const int here = int(std::min(step, end - at));
      in_strips ? load_strips(rows, at, here) : load_rows(rows, at, here);
      for (int64_t i = 0; i < block.size; ++i) {
        in_strips ? select_in_strips(i, here, best[i]) : select(i, here, best[i]);
      }
    }
    for (int64_t i = 0; finish && i < block.size && !team_.stopped(); ++i) best[i].finish();
  }

  // Each query's one nearest row, into `out` at the query's own place. The rows are kFewRows at
  // most.
  void nearest_of_few(const Block& block, const int64_t* rows, Ranked& out) {
    const int count = int(block.count);
    load_strips(rows, block.start, count);
    query_values_.resize(padded_);
    for (int64_t i = block.first; i < block.first + block.size; ++i) {
      keys_in_strips(query_values_.data(), kernel_.load(queries_, i, unit_, query_values_.data()),
                     count);
      double key = keys_[0];
      for (int j = 1; j < count; ++j) key = std::min(key, keys_[j]);
      uint64_t id = ~uint64_t{0};
      for (int j = 0; j < count; ++j)
        id = std::min(id, uint64_t(ids_[j]) | -uint64_t(keys_[j] > key));
      out.keys[i] = key;
      out.ids[i] = int64_t(id);
    }
  }

 private:
  template <class Position>
  void load_rows(const Position* rows, int64_t at, int count) {
    const Matrix& matrix = stored_.rows;
    // Such rows widen as one long row, which matters when they are short.
    if (!rows && !unit_ && matrix.dims == padded_ &&
        matrix.row_stride == padded_ * matrix.dim_stride) {
      Matrix joined = matrix;
      joined.dims *= count;
      kernel_.load(joined, at, false, row_values_.data());
      std::copy_n(stored_.ids + at, count, ids_.begin());
      return;
    }
    for (int j = 0; j < count; ++j) {
      const int64_t row = rows ? rows[at + j] : at + j;
      row_nonzero_[j] = kernel_.load(matrix, row, unit_, &row_values_[j * padded_]);
      ids_[j] = stored_.ids[row];
    }
  }

  template <class Position>
  void load_strips(const Position* rows, int64_t at, int count) {
    const int64_t dims = queries_.dims, whole = ceil_div(count, kStripRows) * kStripRows;
    if (int64_t(places_.size()) < whole) {
      places_.resize(whole);
      keys_.resize(std::max(whole, step_));
      ids_.resize(keys_.size());
      strip_memory_.assign(whole * dims + kStripRows, 0.0);
      // A vector load that straddles two cache lines costs two.
      strips_ = strip_memory_.data() + -uintptr_t(strip_memory_.data()) % 64 / sizeof(double);
    }
    zero_rows_.clear();
    for (int j = 0; j < count; ++j) {
      const int64_t row = rows ? rows[at + j] : at + j;
      if (!kernel_.load(stored_.rows, row, unit_, row_values_.data())) zero_rows_.push_back(j);
      double* column = strips_ + j / kStripRows * kStripRows * dims + j % kStripRows;
      for (int64_t dim = 0; dim < dims; ++dim) column[dim * kStripRows] = row_values_[dim];
      ids_[j] = stored_.ids[row];
    }
  }

  void keys_in_strips(const double* query, bool nonzero, int count) {
    kernel_.column_keys(stored_.measure, query, strips_, queries_.dims, count, keys_.data());
    if (!nonzero) std::fill_n(keys_.begin(), count, kZeroVectorKey);
    for (int j : zero_rows_) keys_[j] = kZeroVectorKey;
  }

  void select_in_strips(int64_t query, int count, Best& best) {
    keys_in_strips(&query_values_[query * padded_], query_nonzero_[query], count);
    const int kept =
        kernel_.lowest_keys(keys_.data(), count, best.k(), best.worst_key(), places_.data());
    for (int at = 0; at < kept; ++at) best.add({keys_[places_[at]], ids_[places_[at]]});
  }

  void select(int64_t query, int count, Best& best) {
    const bool nonzero = query_nonzero_[query];
    if (nonzero) {
      kernel_.keys(stored_.measure, &query_values_[query * padded_], row_values_.data(), count,
                   padded_, keys_.data());
    }
    for (int j = 0; j < count; ++j) {
      const double key = !unit_ || (nonzero && row_nonzero_[j]) ? keys_[j] : kZeroVectorKey;
      if (key <= best.worst_key()) best.add({key, ids_[j]});
    }
  }

  const Kernel& kernel_;
  const Stored& stored_;
  const Matrix& queries_;
  Team& team_;
  const int64_t padded_, step_;
  const bool unit_;
  std::vector<double> query_values_, row_values_, keys_, strip_memory_;
  double* strips_ = nullptr;
  std::vector<int32_t> places_, zero_rows_;
  std::vector<int64_t> ids_;
  std::vector<char> query_nonzero_, row_nonzero_;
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
  const int threads =
      int(std::clamp<int64_t>(m * count / ceil_div(kValuesPerTask, padded), 1, team.threads()));
  if (wanted.k == 1 && wanted.limit == kInfinity && 0 < count && count <= kFewRows &&
      m >= kQueriesWorthStrips && queries.dims <= kMostStripDims) {
    Ranked out{std::vector<int64_t>(m, 1), std::vector<int64_t>(m), std::vector<double>(m), {}};
    const int64_t piece = ceil_div(4 * kValuesPerTask, count * padded);
    team.run(ceil_div(m, piece), [&](int64_t task) {
      const Block block{task * piece, std::min(piece, m - task * piece), 0, count};
      Comparer(kernel, stored, queries, team).nearest_of_few(block, rows, out);
    });
    return out;
  }
  const Split split = split_block(m, count, padded, wanted, threads);
  std::vector<Best> best(m * split.slices, Best(wanted));
  team.run(split.tasks(), [&](int64_t task) {
    const Block block = block_of(split, task, m, count);
    Best* mine = best.data() + task / split.blocks * m + block.first;
    Comparer(kernel, stored, queries, team).compare(block, rows, mine, split.slices == 1);
  });
  return collect(best, m, team);
}

Ranked compare_ranges(const Kernel& kernel, const Stored& stored, const Matrix& queries,
                      const Ranges& ranges, Wanted wanted, const Table* table, Team& team) {
  const int64_t m = queries.rows, padded = queries.padded();
  const double pairs = std::accumulate(ranges.counts, ranges.counts + m, double(m));
  // A task is consecutive blocks. A later slice of a range has lists of its own, past the first m.
  struct Job {
    Block block;
    int64_t list;
    bool whole;
  };
  std::vector<Job> jobs;
  std::vector<size_t> tasks{0};
  int64_t lists = m, values = 0;
  for (int64_t first = 0, end = 0; first < m; first = end) {
    const int64_t start = ranges.starts[first], count = ranges.counts[first];
    while (end < m && ranges.starts[end] == start && ranges.counts[end] == count) ++end;
    const double own = double(end - first) * double(count);
    const double share =
        std::min(std::ceil(own / pairs * team.threads()), own * double(padded) / kValuesPerTask);
    const Split split = split_block(end - first, count, padded, wanted, std::max(int(share), 1));
    for (int64_t task = 0; task < split.tasks(); ++task) {
      Block block = block_of(split, task, end - first, count);
      block.first += first;
      block.start += start;
      const bool later = task >= split.blocks;
      jobs.push_back({block, later ? lists : block.first, split.slices == 1});
      lists += later * block.size;
      values += block.size * (block.count + 1) * padded;
      if (values >= kValuesPerTask) tasks.push_back(jobs.size()), values = 0;
    }
  }
  if (tasks.back() < jobs.size()) tasks.push_back(jobs.size());

  std::vector<Best> best(lists, Best(wanted));
  team.run(int64_t(tasks.size()) - 1, [&](int64_t task) {
    Comparer comparer(kernel, stored, queries, team);
    for (size_t at = tasks[task]; at < tasks[task + 1]; ++at) {
      const Job& job = jobs[at];
      const int32_t* rows = ranges.rows + job.block.start;
      const auto exists = [&](int32_t row) { return row >= 0 && row < stored.rows.rows; };
      if (!std::all_of(rows, rows + job.block.count, exists)) {
        throw std::out_of_range("a range names a row that does not exist");
      }
      comparer.compare(job.block, ranges.rows, &best[job.list], job.whole && !table);
      for (int64_t i = job.list; table && job.whole && i < job.list + job.block.size; ++i) {
        best[i].move_to(*table, i);
      }
    }
  });
  // From the last, so that a block's first slice comes after the others.
  for (auto job = jobs.rbegin(); job != jobs.rend(); ++job) {
    for (int64_t i = 0; i < job->block.size && !job->whole; ++i) {
      Best& joined = best[job->block.first + i];
      if (job->list >= m) {
        joined.merge(best[job->list + i]);
      } else {
        table ? joined.move_to(*table, job->list + i) : joined.finish();
      }
    }
  }
  if (table) return {};
  best.erase(best.begin() + m, best.end());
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
