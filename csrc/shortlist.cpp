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

struct Candidate {
  int32_t position;
  float ceiling;
};

// What one query has gathered from one slice of the rows.
class Gathered {
 public:
  std::vector<Candidate> candidates;
  std::vector<float> floors;  // the k best; a heap with the lowest on top once it is full
  float cutoff = kLowest;     // infinite when the query is crowded

  void add(Candidate candidate, float floor, const Request& request) {
    if (candidates.size() == candidates.capacity()) {
      prune(request);
      if (cutoff == kInfinity) return;
      candidates.reserve(std::max<size_t>(2 * candidates.size(), 4 * request.k + kTileRows));
    }
    candidates.push_back(candidate);
    add_floor(floor, size_t(request.k));
  }

  void absorb(Gathered& other, const Request& request) {
    cutoff = std::max(cutoff, other.cutoff);
    for (float floor : other.floors) add_floor(floor, size_t(request.k));
    candidates.insert(candidates.end(), other.candidates.begin(), other.candidates.end());
    other = {};
  }

  void prune(const Request& request) {
    const auto below = [this](Candidate c) { return c.ceiling < cutoff; };
    candidates.erase(std::remove_if(candidates.begin(), candidates.end(), below), candidates.end());
    if (int64_t(candidates.size()) > request.capacity) {
      cutoff = kInfinity;
      candidates = std::vector<Candidate>();
    }
  }

 private:
  void add_floor(float floor, size_t k) {
    if (floor <= cutoff || k == 0) return;
    if (floors.size() < k) {
      floors.push_back(floor);
      if (floors.size() < k) return;
      std::make_heap(floors.begin(), floors.end(), std::greater<float>());
    } else {
      size_t hole = 0;
      for (size_t child = 1; child < k; child = 2 * hole + 1) {
        child += floors[std::min(child + 1, k - 1)] < floors[child];
        if (floor <= floors[child]) break;
        floors[hole] = floors[child];
        hole = child;
      }
      floors[hole] = floor;
    }
    cutoff = std::max(cutoff, floors[0]);
  }
};

ScanTile scan_for(const Kernel& kernel, const Format& format) {
  if (format.measure == Measure::kManhattan) return kernel.manhattan;
  if (format.measure == Measure::kChebyshev) return kernel.chebyshev;
  return format.int8 ? kernel.int8 : kernel.product;
}

struct Scanner {
  ScanTile scan;
  const PackedRows& rows;
  const float* bias;
  const int32_t* visit;
  const PackedQueries& queries;
  const Request& request;
  Team& team;

  // Queries [first, first + count) against every `slices`-th tile.
  void run(int64_t first, int count, int64_t slice, int64_t slices, Gathered* gathered) const {
    std::vector<float> scratch(4 * size_t(count));
    std::vector<int32_t> listed(count);
    const std::unique_ptr<Hit[]> hits(new Hit[size_t(count) * kTileRows]);
    float* cutoffs = scratch.data();
    for (int i = 0; i < count; ++i) {
      cutoffs[i] = gathered[i].cutoff = std::max(kLowest, request.floors[first + i]);
    }
    TileJob job{};
    job.words = rows.words;
    job.count = count;
    job.queries = queries.codes + first * rows.words;
    job.start = queries.start + first;
    job.step = queries.step + first;
    job.length = queries.length + first;
    job.residual = queries.residual + first;
    job.cutoff = cutoffs;
    job.gain = cutoffs + count;
    job.error = cutoffs + 2 * count;
    job.lift = cutoffs + 3 * count;
    job.listed = listed.data();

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
      const int found = scan(job, hits.get());
      for (int h = 0; h < found; ++h) {
        const Hit hit = hits[h];
        Gathered& mine = gathered[hit.query];
        if (hit.ceiling < mine.cutoff) continue;
        const float gap = (1 + request.caution) * job.error[hit.query] + job.tile.play;
        mine.add({int32_t(tile * kTileRows + hit.lane), hit.ceiling}, hit.ceiling - gap, request);
        cutoffs[hit.query] = mine.cutoff;
        open -= mine.cutoff == kInfinity;
      }
    }
    for (int i = 0; i < count; ++i) gathered[i].prune(request);
  }
};

std::vector<float> masked_bias(const PackedRows& rows, const bool* allowed) {
  std::vector<float> bias(rows.bias, rows.bias + ceil_div(rows.count, kTileRows) * kTileRows);
  for (int64_t i = 0; i < rows.count; ++i) bias[i] = allowed[rows.order[i]] ? bias[i] : -kInfinity;
  return bias;
}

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
  const Scanner scanner{scan_for(kernel, format), rows, bias, visit, queries, request, team};

  std::vector<Gathered> gathered(m * split.slices);
  team.run(split.tasks(), [&](int64_t task) {
    const int64_t block = task % split.blocks, slice = task / split.blocks;
    const int64_t first = part_start(m, split.blocks, block);
    const int count = int(part_start(m, split.blocks, block + 1) - first);
    if (count) scanner.run(first, count, slice, split.slices, &gathered[slice * m + first]);
  });

  Shortlist out;
  int64_t total = 0;
  for (int64_t i = 0; i < m; ++i) {
    for (int64_t slice = 1; slice < split.slices; ++slice) {
      gathered[i].absorb(gathered[slice * m + i], request);
    }
    if (split.slices > 1) gathered[i].prune(request);
    out.starts.push_back(total);
    out.counts.push_back(int64_t(gathered[i].candidates.size()));
    out.cutoffs.push_back(gathered[i].cutoff);
    total += out.counts.back();
  }
  out.rows.reserve(total);
  out.ceilings.reserve(total);
  for (int64_t i = 0; i < m; ++i) {
    for (const Candidate candidate : gathered[i].candidates) {
      out.rows.push_back(rows.order[candidate.position]);
      out.ceilings.push_back(candidate.ceiling);
    }
    gathered[i] = {};
  }
  return out;
}

}  // namespace surefoot
