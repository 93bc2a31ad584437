#include "shortlist.h"

#include <algorithm>
#include <memory>

#include "candidates.h"
#include "prefetch.h"
#include "split.h"

namespace surefoot {
namespace {

// A block's codes stay in the second-level cache while the tiles stream past.
constexpr int64_t kBlockBytes = 256 << 10, kMostQueries = 256, kFewestQueries = 16;
// Less than this is scanned before another thread would wake.
constexpr int64_t kSliceBytes = 512 << 10;

struct Scanner {
  ScanTile scan;
  const PackedRows& rows;
  const float* bias;
  const int32_t* visit;
  const PackedQueries& queries;
  const Request& request;
  Team& team;

  // Queries [first, first + count) against every `slices`-th tile.
  void run(int64_t first, int count, int64_t slice, int64_t slices, CandidateList* lists) const {
    std::vector<float> scratch(4 * size_t(count));
    std::vector<int32_t> listed(count);
    const std::unique_ptr<Hit[]> hits(new Hit[size_t(count) * kTileRows]);
    float* thresholds = scratch.data();
    for (int i = 0; i < count; ++i) {
      thresholds[i] = lists[i].threshold = std::max(kLowest, request.lower_bounds[first + i]);
    }
    TileJob job{};
    job.words = rows.words;
    job.count = count;
    job.queries = queries.codes + first * rows.words;
    job.start = queries.start + first * queries.starts;
    job.step = queries.step + first;
    job.length = queries.length + first;
    job.residual = queries.residual + first;
    job.threshold = thresholds;
    job.gain = thresholds + count;
    job.error = thresholds + 2 * count;
    job.addend = thresholds + 3 * count;
    job.listed = listed.data();
    const Filter& filter = request.filter;
    job.named = filter.groups ? filter.named + first : nullptr;
    job.inside = filter.inside;

    const int64_t tiles = ceil_div(rows.count, kTileRows), tile_words = rows.words * kTileRows;
    const int64_t poll_every = std::max<int64_t>(1, (1 << 24) / (tile_words * count));
    int open = count;
    for (int64_t at = slice, since_poll = 0; at < tiles && open; at += slices) {
      if (++since_poll == poll_every) {
        if (team.stopped()) return;
        since_poll = 0;
      }
      const int64_t tile = visit[at], next = visit[std::min(at + slices, tiles - 1)];
      prefetch(rows.tiles + next);
      job.rows = rows.codes + tile * tile_words;
      job.next_rows = rows.codes + next * tile_words;
      job.bias = bias + tile * kTileRows;
      job.tile = rows.tiles[tile];
      if (filter.groups) {
        job.groups = filter.groups + tile * kTileRows;
        const int read = filter.inside ? kTileRows : 1;
        for (int i = 0; i < read; i += kLineWords) prefetch(filter.groups + next * kTileRows + i);
      }
      const int found = scan(job, hits.get());
      for (int h = 0; h < found; ++h) {
        const Hit hit = hits[h];
        CandidateList& mine = lists[hit.query];
        if (hit.upper_bound < mine.threshold) continue;
        const float gap = (1 + request.caution) * job.error[hit.query] + job.tile.slack;
        mine.add({int32_t(tile * kTileRows + hit.lane), hit.upper_bound}, hit.upper_bound - gap,
                 request);
        thresholds[hit.query] = mine.threshold;
        open -= mine.threshold == kInfinity;
      }
    }
    for (int i = 0; i < count; ++i) lists[i].prune(request);
  }
};

}  // namespace

Shortlist shortlist(const Kernel& kernel, const Format& format, const PackedRows& rows,
                    const int32_t* visit, const PackedQueries& queries, const Request& request,
                    Team& team) {
  const int64_t m = queries.count;
  const int64_t most = std::clamp(kBlockBytes / (4 * rows.words), kFewestQueries, kMostQueries);
  const Split split(m, kFewestQueries, most, rows.count * rows.words * 4 / kSliceBytes,
                    team.threads());
  const std::vector<float> masked =
      request.allowed ? masked_bias(rows, request.allowed) : std::vector<float>();
  const float* bias = request.allowed ? masked.data() : rows.bias;
  const Scanner scanner{format.scan(kernel.listing), rows, bias, visit, queries, request, team};

  std::vector<CandidateList> lists(m * split.slices);
  team.run(split.tasks(), [&](int64_t task) {
    const int64_t block = task % split.blocks, slice = task / split.blocks;
    const int64_t first = part_start(m, split.blocks, block);
    const int count = int(part_start(m, split.blocks, block + 1) - first);
    if (count) scanner.run(first, count, slice, split.slices, &lists[slice * m + first]);
  });

  return gather(lists, m, rows.order, request);
}

}  // namespace surefoot
