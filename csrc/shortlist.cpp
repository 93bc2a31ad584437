#include "shortlist.h"

#include <algorithm>
#include <functional>
#include <limits>
#include <memory>

#include "prefetch.h"
#include "split.h"

namespace surefoot {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kLowest = std::numeric_limits<float>::lowest();

// A block's codes stay in the second-level cache while the tiles stream past.
constexpr int64_t kBlockBytes = 256 << 10, kMostQueries = 256, kFewestQueries = 16;
// Less than this is scanned before another thread would wake.
constexpr int64_t kSliceBytes = 512 << 10;

// One query's candidates from one slice of the rows.
class CandidateList {
 public:
  std::vector<Candidate> candidates;
  std::vector<float> lower_bounds;  // the k best; a heap with the lowest on top once it is full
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
    const auto below = [this](Candidate c) { return c.upper_bound < threshold; };
    candidates.erase(std::remove_if(candidates.begin(), candidates.end(), below), candidates.end());
    if (int64_t(candidates.size()) > request.capacity) {
      threshold = kInfinity;
      candidates = std::vector<Candidate>();
    }
  }

 private:
  void add_lower_bound(float lower_bound, size_t k) {
    if (lower_bound <= threshold || k == 0) return;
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

  Shortlist out;
  int64_t total = 0;
  for (int64_t i = 0; i < m; ++i) {
    for (int64_t slice = 1; slice < split.slices; ++slice) {
      lists[i].merge(lists[slice * m + i], request);
    }
    if (split.slices > 1) lists[i].prune(request);
    out.starts.push_back(total);
    out.counts.push_back(int64_t(lists[i].candidates.size()));
    out.thresholds.push_back(lists[i].threshold == kLowest ? -kInfinity : lists[i].threshold);
    total += out.counts.back();
  }
  out.rows.reserve(total);
  out.upper_bounds.reserve(total);
  for (int64_t i = 0; i < m; ++i) {
    for (const Candidate candidate : lists[i].candidates) {
      out.rows.push_back(rows.order[candidate.position]);
      out.upper_bounds.push_back(candidate.upper_bound);
    }
    lists[i] = {};
  }
  return out;
}

}  // namespace surefoot
