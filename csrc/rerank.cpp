#include "rerank.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <memory>
#include <numeric>
#include <stdexcept>

#include "best.h"
#include "formula.h"
#include "prefetch.h"
#include "split.h"
#include "widened.h"

namespace surefoot {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
// Fewer values than this are compared before another thread would wake.
constexpr int64_t kValuesPerTask = 1 << 16;
// Sorting and writing a neighbour takes as long as comparing so many values.
constexpr int64_t kValuesPerNeighbour = 128;
// A block of queries stays in the second-level cache, and so do its keys for so many rows.
constexpr int64_t kQueryBlockValues = 1 << 15, kBlockRows = 256;
// pair_keys' rows stay in the first.
constexpr int64_t kRowBlockValues = 2048;
// From so many queries on, short rows are worth turning into strips, which the second level holds.
constexpr int64_t kQueriesWorthStrips = 4, kMostStripDims = 128;
constexpr int64_t kStripValues = 1 << 15, kMostStripRows = 2048;
// pair_keys' tasks are longer, as it follows another library's search, whose threads still spin.
constexpr int64_t kValuesPerPairTask = 1 << 20;

// `size` queries from `first` on, against `count` listed rows from `start` on.
struct Block {
  int64_t first, size, start, count;
};

Split split_block(int64_t queries, int64_t rows, int64_t padded, Wanted wanted, int threads) {
  const int64_t most = std::clamp<int64_t>(kQueryBlockValues / padded, 1, 128);
  // A slice's k neighbours are sorted twice, which its rows' values must repay.
  const int64_t weighted = rows * std::max<int64_t>(padded / kValuesPerNeighbour, 1);
  const int64_t slices = weighted / (2 * std::min(wanted.k, int64_t{1} << 16));
  return Split(queries, 4, most, std::min(slices, rows), threads);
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
        dims_(queries.dims),
        team_(team),
        rows_(kernel, stored.rows, stored.measure, 0),
        formula_(rows_, queries) {}

  // Adds to each query's list. Null `rows` lists the stored rows.
  template <class Position>
  void compare(const Block& block, const Position* rows, Best* best) {
    formula_.set_queries(block.first, int(block.size));
    const int64_t end = block.start + block.count;
    const bool in_strips = block.size >= kQueriesWorthStrips && dims_ <= kMostStripDims;
    const int64_t step = in_strips ? std::min(kStripValues / dims_, kMostStripRows) : kBlockRows;
    for (int64_t at = block.start; at < end && !team_.stopped(); at += step) {
      const int count = int(std::min(step, end - at));
      const auto row_at = [rows, at](int64_t j) { return rows ? rows[at + j] : at + j; };
      grow(keys_, in_strips ? count + kStripRows : count * block.size);
      grow(places_, count);
      in_strips ? load_strips(row_at, count) : formula_.keys(row_at, count, keys_.data());
      for (int i = 0; i < block.size; ++i) {
        if (in_strips) keys_in_strips(i, count);
        const double* const keys = keys_.data() + (in_strips ? 0 : i * count);
        const int kept =
            kernel_.lowest_keys(keys, count, best[i].k(), best[i].worst_key(), places_.data());
        for (int j = 0; j < kept; ++j) {
          best[i].add({keys[places_[j]], stored_.ids[row_at(places_[j])]});
        }
      }
    }
  }

 private:
  template <class T>
  static void grow(std::vector<T>& values, int64_t size) {
    if (int64_t(values.size()) < size) values.resize(size);
  }

  template <class RowAt>
  void load_strips(RowAt row_at, int count) {
    grow(strip_memory_, ceil_div(count, kStripRows) * kStripRows * dims_ + kLineWords);
    grow(row_values_, stored_.rows.padded());
    double* const strips = aligned(strip_memory_.data());
    const bool unit = stored_.measure == Measure::kChord;
    zero_rows_.clear();
    for (int j = 0; j < count; ++j) {
      if (!kernel_.load(stored_.rows, row_at(j), unit, row_values_.data())) zero_rows_.push_back(j);
      double* column = strips + j / kStripRows * kStripRows * dims_ + j % kStripRows;
      for (int64_t dim = 0; dim < dims_; ++dim) column[dim * kStripRows] = row_values_[dim];
    }
  }

  void keys_in_strips(int query, int count) {
    kernel_.column_keys(stored_.measure, formula_.query(query), aligned(strip_memory_.data()),
                        dims_, count, keys_.data());
    if (!formula_.nonzero(query)) std::fill_n(keys_.begin(), count, kZeroVectorKey);
    for (int j : zero_rows_) keys_[j] = kZeroVectorKey;
  }

  const Kernel& kernel_;
  const Stored& stored_;
  const int64_t dims_;
  Team& team_;
  const FormulaRows rows_;
  Formula formula_;
  std::vector<double> row_values_, keys_, strip_memory_;
  std::vector<int32_t> places_, zero_rows_;
};

// One thread's lists for blocks that meet all their rows at once. They are used again and again, as
// allocating one takes longer than a search of few rows.
class TableWriter {
 public:
  TableWriter(Wanted wanted, const Table& table) : wanted_(wanted), table_(table) {}

  template <class Position>
  void compare(Comparer& comparer, const Block& block, const Position* rows) {
    if (int64_t(best_.size()) < block.size) best_.resize(block.size, Best(wanted_));
    comparer.compare(block, rows, best_.data());
    for (int64_t i = 0; i < block.size; ++i) best_[i].move_to(table_, block.first + i);
  }

 private:
  const Wanted wanted_;
  const Table table_;
  std::vector<Best> best_;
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
  constexpr int64_t kAtOnce = 2 * kFormulaRows;
  const int64_t m = queries.rows, padded = queries.padded();
  const FormulaRows rows(kernel, stored.rows, stored.measure, 0);
  const int64_t values = std::accumulate(listed.counts, listed.counts + m, m) * padded;
  const int64_t tasks = std::min(m, ceil_div(values, kValuesPerTask));
  std::vector<Best> best(m, Best(wanted));
  std::vector<double> lowest(m);
  team.run(tasks, [&](int64_t task) {
    Formula formula(rows, queries);
    for (int64_t i = part_start(m, tasks, task); i < part_start(m, tasks, task + 1); ++i) {
      formula.set_queries(i);
      const int32_t* const listed_rows = listed.rows + listed.starts[i];
      const float* const upper_bounds = listed.upper_bounds + listed.starts[i];
      const int64_t count = listed.counts[i];
      double least = kInfinity, keys[kAtOnce];
      for (int64_t at = 0, fetched = 0; at < count; at += kAtOnce) {
        if (at % 1024 == 1024 - kAtOnce && team.stopped()) return;
        for (; fetched < std::min(count, at + 2 * kAtOnce); ++fetched) {
          prefetch_row(stored.rows, listed_rows[fetched]);
          prefetch(stored.ids + listed_rows[fetched]);
        }
        const int64_t here = std::min(kAtOnce, count - at);
        formula.keys([&](int64_t j) { return listed_rows[at + j]; }, here, keys);
        for (int64_t j = 0; j < here; ++j) {
          const double implied_offset = listed.gains[i] * keys[j] + upper_bounds[at + j];
          // A NaN stays, to be seen as a fault.
          if (implied_offset < least || implied_offset != implied_offset) least = implied_offset;
          best[i].add({keys[j], stored.ids[listed_rows[at + j]]});
        }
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
                   const int64_t* rows, int64_t count, Wanted wanted, Team& team,
                   const Table* table) {
  const int64_t m = queries.rows, padded = queries.padded();
  const int64_t values = count * padded + std::min(count, wanted.k) * kValuesPerNeighbour;
  const int threads =
      int(std::clamp<double>(double(m) * double(values) / kValuesPerTask, 1, team.threads()));
  const Split split = split_block(m, count, padded, wanted, threads);
  if (table && split.slices == 1) {
    std::atomic<int64_t> next{0};
    team.run(std::min<int64_t>(threads, split.blocks), [&](int64_t) {
      Comparer comparer(kernel, stored, queries, team);
      TableWriter writer(wanted, *table);
      for (int64_t task; !team.stopped() && (task = next++) < split.blocks;) {
        writer.compare(comparer, block_of(split, task, m, count), rows);
      }
    });
    return {};
  }
  std::vector<Best> best(m * split.slices, Best(wanted));
  team.run(split.tasks(), [&](int64_t task) {
    const Block block = block_of(split, task, m, count);
    Best* mine = best.data() + task / split.blocks * m + block.first;
    Comparer(kernel, stored, queries, team).compare(block, rows, mine);
    for (int64_t i = 0; split.slices == 1 && i < block.size && !team.stopped(); ++i)
      mine[i].finish();
  });
  if (!table) return collect(best, m, team);
  team.run(m, [&](int64_t i) {
    for (int64_t slice = 1; slice < split.slices; ++slice) best[i].merge(best[slice * m + i]);
    best[i].move_to(*table, i);
  });
  return {};
}

Ranked compare_ranges(const Kernel& kernel, const Stored& stored, const Matrix& queries,
                      const Ranges& ranges, Wanted wanted, const Table* table, Team& team) {
  constexpr int64_t kMostFetchedValues = 512;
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
    TableWriter writer(wanted, table ? *table : Table{});
    for (size_t at = tasks[task]; at < tasks[task + 1]; ++at) {
      const Job& job = jobs[at];
      const int32_t* rows = ranges.rows + job.block.start;
      const auto exists = [&](int32_t row) { return row >= 0 && row < stored.rows.rows; };
      if (!std::all_of(rows, rows + job.block.count, exists)) {
        throw std::out_of_range("a range names a row that does not exist");
      }
      // A short range is read before its rows' misses could overlap, so the next is fetched now.
      if (at + 1 < tasks[task + 1] && jobs[at + 1].block.count * padded <= kMostFetchedValues) {
        const Block& next = jobs[at + 1].block;
        for (int64_t i = next.start; i < next.start + next.count; ++i) {
          if (!exists(ranges.rows[i])) continue;
          prefetch_row(stored.rows, ranges.rows[i]), prefetch(stored.ids + ranges.rows[i]);
        }
      }
      if (table && job.whole) {
        writer.compare(comparer, job.block, ranges.rows);
        continue;
      }
      comparer.compare(job.block, ranges.rows, &best[job.list]);
      for (int64_t i = 0; job.whole && i < job.block.size; ++i) best[job.list + i].finish();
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
        kernel.scattered_keys(measure, {query, 1, 0}, addresses, here, padded, keys + at);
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
