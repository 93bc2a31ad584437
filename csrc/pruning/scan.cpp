#include "scan.h"

#include <algorithm>
#include <memory>
#include <numeric>

#include "../candidates.h"
#include "../kernels/inline.h"
#include "../prefetch.h"
#include "cell_queries.h"

namespace surefoot {
namespace {

// So many queries are scanned together. A task has more, as only some of them reach any one cell.
constexpr int64_t kMostTogether = 512, kMostInTask = 2048, kFewestInTask = 16;
constexpr int64_t kTogetherBytes = 256 << 10;
// Less than this is scanned before another thread would wake.
constexpr int64_t kSliceBytes = 512 << 10;

struct Inputs {
  const Kernel& kernel;
  const Format& format;
  const PackedRows& rows;
  const Vectors& vectors;
  const Request& request;
  const CellVisits& cells;
  const WholeRows* whole;
  Team& team;
};

// Scans every `slices`-th tile of the cells that a block of queries reaches, on one thread.
class SliceScanner : Inputs {
 public:
  // The block is sorted by home cell. `lists` and `read` have an entry for every query of the call.
  SliceScanner(const Inputs& inputs, const int32_t* block, int64_t count, int64_t slice,
               int64_t slices, CandidateList* lists, RowsRead* read)
      : Inputs(inputs),
        block_(block),
        count_(count),
        slice_(slice),
        slices_(slices),
        lists_(lists),
        read_(read),
        most_(std::min(count,
                       std::clamp<int64_t>(kTogetherBytes / (4 * rows.words), 16, kMostTogether))),
        packer_(kernel, format, vectors, block, count, most_),
        followed_(most_),
        chosen_(most_),
        named_(most_),
        listed_(most_),
        thresholds_(most_),
        scratch_(3 * most_),
        hits_(new Hit[most_ * kTileRows]) {}

  // Each query takes its home cell first, which gives it a high threshold.
  void run() {
    for (int64_t i = 0; i < count_; ++i) {
      lists_[block_[i]].threshold = std::max(kLowest, request.lower_bounds[block_[i]]);
      visits_.push_back({cells.homes[block_[i]], int32_t(i)});
    }
    scan_visits();
    at_home_ = false;
    for (int64_t i = 0; i < count_; ++i) plan_visits(i);
    scan_visits();
  }

 private:
  // All that most hits need of their query, in one cache line.
  struct WholeQuery {
    const int16_t* codes;
    float step, length, residual, threshold;
    int64_t rows_left;
  };

  struct Visit {
    int32_t cell, place;
  };

  // The greatest gain times key that is still wanted.
  double limit(int64_t query) const {
    return cells.offsets[query] - double(lists_[query].threshold);
  }

  void plan_visits(int64_t place) {
    const int64_t query = block_[place];
    const float* least = cells.least_keys + query * cells.count;
    const double most = limit(query);
    const int32_t home = cells.homes[query];
    size_t size = visits_.size();
    visits_.resize(size + cells.count);
    for (int32_t c = 0; c < cells.count; ++c) {
      visits_[size] = {c, int32_t(place)};
      size += (least[c] <= most) & (c != home);
    }
    visits_.resize(size);
  }

  // Cell by cell, leaving out the visits that a threshold has come to rule out.
  void scan_visits() {
    std::vector<int64_t> ends(cells.count + 1);
    for (const Visit visit : visits_) ++ends[visit.cell + 1];
    std::partial_sum(ends.begin(), ends.end(), ends.begin());
    places_.resize(visits_.size());
    for (const Visit visit : visits_) places_[ends[visit.cell]++] = visit.place;
    visits_.clear();
    for (int64_t cell = 0, first = 0; cell < cells.count; first = ends[cell++]) {
      if (cells.edges[cell] + slice_ >= cells.edges[cell + 1]) continue;
      int32_t* const places = places_.data() + first;
      int64_t size = 0;
      for (int64_t i = 0; i < ends[cell] - first; ++i) {
        const int64_t query = block_[places[size] = places[i]];
        size += cells.least_keys[query * cells.count + cell] <= limit(query);
      }
      for (int64_t part = 0, parts = ceil_div(size, most_); part < parts; ++part) {
        const int64_t start = part_start(size, parts, part);
        scan_together(cell, places + start, int(part_start(size, parts, part + 1) - start));
      }
    }
    for (int64_t i = 0; i < count_; ++i) lists_[block_[i]].prune(request);
  }

  TileJob job_for(int64_t cell, const int32_t* places, int count) {
    const PackedQueries& queries = packer_.choose(cell, places, count);
    for (int i = 0; i < count; ++i) {
      const int32_t query = chosen_[i] = block_[places[i]];
      if (request.filter.groups) named_[i] = request.filter.named[query];
      if (std::isnan(packer_.rescaling(i).shift)) lists_[query].threshold = kInfinity;
      thresholds_[i] = packer_.rescaling(i).threshold(lists_[query].threshold);
      if (whole) followed_[i] = whole_query(query);
    }
    TileJob job{};
    job.words = rows.words, job.count = count, job.inside = request.filter.inside;
    job.queries = queries.codes, job.start = queries.start;
    job.step = queries.step, job.length = queries.length, job.residual = queries.residual;
    job.named = named_.data(), job.listed = listed_.data(), job.threshold = thresholds_.data();
    job.gain = scratch_.data(), job.error = job.gain + most_, job.addend = job.error + most_;
    return job;
  }

  void scan_together(int64_t cell, const int32_t* places, int count) {
    const ScanTile scan = format.scan(kernel.listing);
    TileJob job = job_for(cell, places, count);
    const int64_t end = cells.edges[cell + 1], tile_words = rows.words * kTileRows;
    int64_t scanned = 0;
    for (int64_t tile = cells.edges[cell] + slice_; tile < end;
         tile += slices_, scanned += kTileRows) {
      if ((since_poll_ += tile_words * count) > 1 << 24) {
        if (team.stopped()) return;
        since_poll_ = 0;
      }
      const int64_t next = std::min(tile + slices_, end - 1);
      prefetch(rows.tiles + next);
      for (int i = 0; i < kTileRows; i += kLineWords) prefetch(rows.bias + next * kTileRows + i);
      job.rows = rows.codes + tile * tile_words;
      job.next_rows = rows.codes + next * tile_words;
      job.bias = rows.bias + tile * kTileRows;
      job.tile = rows.tiles[tile];
      if (request.filter.groups) job.groups = request.filter.groups + tile * kTileRows;
      const int found = scan(job, hits_.get());
      if (!whole) {
        add_hits(job, tile, found);
        continue;
      }
      // The whole rows are fetched while the next tile is scanned, unless thresholds are still low.
      follow_hits();
      fetch_hits(tile, found);
      if (at_home_) follow_hits();
    }
    follow_hits();
    for (int i = 0; i < count; ++i) {
      read_[chosen_[i]].scanned += scanned;
      if (whole) read_[chosen_[i]].whole = whole->most / slices_ - followed_[i].rows_left;
    }
  }

  // Returns the query's threshold.
  float add(int chosen, int64_t position, float upper_bound, float gap) {
    CandidateList& mine = lists_[chosen_[chosen]];
    if (upper_bound >= mine.threshold) {
      mine.add({int32_t(position), upper_bound}, upper_bound - gap, request);
      thresholds_[chosen] = packer_.rescaling(chosen).threshold(mine.threshold);
    }
    return mine.threshold;
  }

  SUREFOOT_NOINLINE void add_hits(const TileJob& job, int64_t tile, int found) {
    for (int h = 0; h < found; ++h) {
      const auto [chosen, lane, local] = hits_[h];
      if (local < thresholds_[chosen]) continue;
      const Rescaling& rescaling = packer_.rescaling(chosen);
      const float upper_bound = rescaling.upper_bound(local);
      const double error = (1 + request.caution) * job.error[chosen] + job.tile.slack;
      add(chosen, tile * kTileRows + lane, upper_bound, rescaling.gap(upper_bound, error));
    }
  }

  SUREFOOT_NOINLINE void fetch_hits(int64_t tile, int found) {
    fetched_tile_ = tile;
    fetched_.assign(hits_.get(), hits_.get() + found);
    if (int64_t(products_.size()) < found) {
      products_.resize(found), whole_rows_.resize(found), whole_queries_.resize(found);
    }
    const int64_t bytes = whole->dims * whole->code_bytes;
    const char* const first = whole->codes + tile * kTileRows * bytes;
    uint64_t lanes = 0;
    for (int h = 0; h < found; ++h) {
      lanes |= uint64_t{1} << hits_[h].lane;
      whole_rows_[h] = first + hits_[h].lane * bytes;
      whole_queries_[h] = followed_[hits_[h].query].codes;
    }
    if (found) prefetch(whole->tiles + tile);
    for (; lanes; lanes &= lanes - 1) {
      const int lane = lowest_bit(lanes);
      prefetch(whole->bias + tile * kTileRows + lane);
      for (int64_t at = 0; at < bytes; at += 64) SUREFOOT_PREFETCH(first + lane * bytes + at);
    }
  }

  // Takes each fetched hit's upper bound from its whole row. All the products come first, so that
  // none waits for the branches of the hit before it.
  SUREFOOT_NOINLINE void follow_hits() {
    const int64_t tile = fetched_tile_;
    const int found = int(fetched_.size());
    if (!found) return;
    kernel.pruning.whole_products[whole->code_bytes - 1](whole_rows_.data(), whole_queries_.data(),
                                                         found, whole->dims, products_.data());
    const Tile factors = whole->tiles[tile];
    const float* const bias = whole->bias + tile * kTileRows;
    for (int h = 0; h < found; ++h) {
      const int chosen = fetched_[h].query, lane = fetched_[h].lane;
      WholeQuery& query = followed_[chosen];
      const float error = query.length * factors.residual + query.residual * factors.length;
      const float upper_bound =
          float(products_[h]) * (query.step * factors.step) + (bias[lane] + error);
      if (--query.rows_left < 0) {
        query.threshold = thresholds_[chosen] = lists_[chosen_[chosen]].threshold = kInfinity;
      } else if (upper_bound >= query.threshold) {
        const float gap = (1 + request.caution) * error + factors.slack;
        query.threshold = add(chosen, tile * kTileRows + lane, upper_bound, gap);
      }
    }
    fetched_.clear();
  }

  WholeQuery whole_query(int64_t query) const {
    const PackedQueries& all = whole->queries;
    const int16_t* codes = reinterpret_cast<const int16_t*>(all.codes);
    return {codes + query * (whole->dims + whole->dims % 2),
            all.step[query],
            all.length[query],
            all.residual[query],
            lists_[query].threshold,
            whole->most / slices_ - read_[query].whole};
  }

  const int32_t* const block_;
  const int64_t count_, slice_, slices_;
  CandidateList* const lists_;
  RowsRead* const read_;
  const int64_t most_;
  int64_t since_poll_ = 0, fetched_tile_ = 0;
  bool at_home_ = true;
  std::vector<Hit> fetched_;
  CellQueries packer_;
  std::vector<Visit> visits_;
  std::vector<WholeQuery> followed_;
  std::vector<int32_t> places_, chosen_, named_, listed_;
  std::vector<const char*> whole_rows_;
  std::vector<const int16_t*> whole_queries_;
  std::vector<int32_t> products_;
  std::vector<float> thresholds_, scratch_;
  const std::unique_ptr<Hit[]> hits_;
};

}  // namespace

Shortlist pruned_shortlist(const Kernel& kernel, const Format& format, const PackedRows& rows,
                           const Vectors& vectors, const Request& request, const CellVisits& cells,
                           const WholeRows* whole, RowsRead* read, Team& team) {
  const int64_t m = vectors.queries.rows;
  std::vector<int32_t> order(m);
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [&](int32_t a, int32_t b) { return cells.homes[a] < cells.homes[b]; });
  // Cells have their own centres where a query reaches few of them. Some then take far longer than
  // others, so there are more tasks than threads.
  const bool few = vectors.centres;
  const int64_t most =
      few ? std::clamp<int64_t>(m / (2 * team.threads()), 64, kMostInTask) : kMostTogether;
  const int64_t bytes = rows.count * rows.words * 4 / (few ? 16 : 1);
  const Split split(m, kFewestInTask, most, bytes / kSliceBytes, team.threads());
  const Inputs inputs{kernel, format, rows, vectors, request, cells, whole, team};

  std::vector<CandidateList> lists(m * split.slices);
  std::vector<RowsRead> counts(m * split.slices);
  team.run(split.tasks(), [&](int64_t task) {
    const int64_t block = task % split.blocks, slice = task / split.blocks;
    const int64_t first = part_start(m, split.blocks, block);
    if (const int64_t count = part_start(m, split.blocks, block + 1) - first) {
      SliceScanner(inputs, &order[first], count, slice, split.slices, &lists[slice * m],
                   &counts[slice * m])
          .run();
    }
  });
  std::fill_n(read, m, RowsRead{});
  for (int64_t i = 0; i < m * split.slices; ++i) {
    read[i % m].scanned += counts[i].scanned, read[i % m].whole += counts[i].whole;
  }
  return gather(lists, m, rows.order, request);
}

}  // namespace surefoot
