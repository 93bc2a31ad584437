// The bit-sliced scan. A query's sum starts so high that only a row with enough bits in common
// carries out of it, and only those rows' keys are computed.
#include <numeric>

#include "../split.h"
#include "nearest.h"
#include "words.h"

namespace surefoot::bits {
namespace {

// A tile is read from memory once for a block of queries, whose lists stay in the second cache.
constexpr int64_t kFewestQueries = 16, kMostQueries = 256;
// Fewer planes than this are added before another thread would wake.
constexpr int64_t kPlanesPerSlice = 1 << 13;

struct TileBounds {
  int64_t fewest, most;  // bits set in a row
  int64_t lowest_id;
};

int64_t rows_in(const Plane& plane) {
  int64_t count = 0;
  for (uint64_t word : plane.words) count += word ? count_ones(word) : 0;
  return count;
}

// The k-th highest of the sums of at least k chosen rows, found a digit at a time.
int64_t kth_sum(const Plane* sum, int digits, Plane chosen, int64_t k) {
  int64_t value = 0;
  for (int digit = digits - 1; digit >= 0; --digit) {
    Plane high;
    for (int w = 0; w < kPlaneWords; ++w) high.words[w] = chosen.words[w] & sum[digit].words[w];
    if (const int64_t count = rows_in(high); count >= k) {
      chosen = high, value |= int64_t{1} << digit;
    } else {
      for (int w = 0; w < kPlaneWords; ++w) chosen.words[w] ^= high.words[w];
      k -= count;
    }
  }
  return value;
}

// One query's way through the tiles.
class QueryScan {
 public:
  QueryScan(const Kernel& kernel, const Sliced& rows, const Rows& queries, int64_t query,
            int64_t bits, const Request& request, Nearest& nearest)
      : rows_(rows), request_(request), query_(query), nearest_(nearest), bits_(bits) {
    offsets_.reserve(bits + kPlanesAtOnce);
    for (int64_t at = 0; at < queries.bytes; at += 8) {
      for_each_one(word_at(queries[query], at, queries.bytes),
                   [&](int bit) { offsets_.push_back(uint32_t((8 * at + bit) * sizeof(Plane))); });
    }
    offsets_.resize(ceil_div(bits_, kPlanesAtOnce) * kPlanesAtOnce,
                    uint32_t((queries.planes() - 1) * sizeof(Plane)));
    int size = 0;
    while (bits_ >> kSumDigits[size]) ++size;
    digits_ = kSumDigits[size], add_ = kernel.add[size];
  }

  // Returns how many more rows are held.
  int64_t visit(int64_t tile, const Plane* planes, const TileBounds& bounds, Plane* sum) {
    if (bounds.fewest != aimed_at_) aim(bounds.fewest);
    const int64_t needed = needed_ + (only_ties_ && bounds.lowest_id > nearest_.worst().id);
    if (needed > std::min(bits_, bounds.most)) return 0;
    const uint32_t start = uint32_t((int64_t{1} << digits_) - needed);
    if (!add_(planes, offsets_.data(), int64_t(offsets_.size()), start, sum)) return 0;
    return take(tile, bounds, sum, needed);
  }

 private:
  // Finds the fewest bits in common with which a row that has `fewest` or more set is wanted.
  void aim(int64_t fewest) {
    const double worst = nearest_.worst().key;
    const auto best = [&](int64_t common) {
      return key_of(request_.measure, bits_, std::max(fewest, common), common);
    };
    while (needed_ > 0 && best(needed_ - 1) <= worst) --needed_;
    while (needed_ <= bits_ && best(needed_) > worst) ++needed_;
    only_ties_ = needed_ <= bits_ && best(needed_) == worst;
    aimed_at_ = fewest;
  }

  // Below its carry, the sum of a row that has carried is its bits in common less `needed`.
  int64_t take(int64_t tile, const TileBounds& bounds, const Plane* sum, int64_t needed) {
    const int64_t first = tile * kTileRows, before = nearest_.size();
    Plane hits;
    for (int w = 0; w < kPlaneWords; ++w) {
      hits.words[w] = sum[digits_].words[w] & rows_.allowed[tile].words[w];
      for_each_one(request_.groups ? hits.words[w] : 0, [&](int bit) {
        hits.words[w] ^= uint64_t{!request_.passes(query_, first + 64 * w + bit)} << bit;
      });
    }
    if (rows_in(hits) / 2 > request_.k + 4) {
      const int64_t common = needed + kth_sum(sum, digits_, hits, request_.k);
      nearest_.limit(key_of(request_.measure, bits_, bounds.most, common));
      aim(bounds.fewest);
      if (needed_ > needed) keep_from(needed_ - needed, sum, hits);
    }
    for (int w = 0; w < kPlaneWords; ++w) {
      for_each_one(hits.words[w], [&](int bit) {
        int64_t common = needed;
        for (int digit = 0; digit < digits_; ++digit) {
          common += int64_t(sum[digit].words[w] >> bit & 1) << digit;
        }
        const int64_t row = first + 64 * w + bit;
        const double key = key_of(request_.measure, bits_, rows_.bit_counts[row], common);
        if (key > nearest_.worst().key) return;
        nearest_.add({key, rows_.ids[row]});
        aimed_at_ = -1;
      });
    }
    return nearest_.size() - before;
  }

  // Leaves the hits whose sums are at least `least`.
  void keep_from(int64_t least, const Plane* sum, Plane& hits) const {
    for (int w = 0; w < kPlaneWords; ++w) {
      uint64_t reaches = ~uint64_t{0};
      for (int digit = 0; digit < digits_; ++digit) {
        const uint64_t word = sum[digit].words[w];
        reaches = least >> digit & 1 ? reaches & word : reaches | word;
      }
      hits.words[w] &= reaches;
    }
  }

  const Sliced& rows_;
  const Request& request_;
  const int64_t query_;
  Nearest& nearest_;
  const int64_t bits_;
  std::vector<uint32_t> offsets_;
  AddPlanes add_;
  int digits_;
  int64_t needed_ = 0, aimed_at_ = -1;
  bool only_ties_ = false;  // whether a row with just `needed_` in common can at best tie
};

}  // namespace

Found scan(const Kernel& kernel, const Sliced& rows, const Rows& queries, const Request& request,
           Team& team) {
  const int64_t m = queries.count, tiles = ceil_div(rows.count, kTileRows);
  // Queries with like bit counts skip the same tiles, and their loops are equally long.
  std::vector<int32_t> bit_counts(m);
  count_bits(kernel, queries, bit_counts.data(), team);
  std::vector<int64_t> order(m);
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [&](int64_t a, int64_t b) { return bit_counts[a] < bit_counts[b]; });

  const int64_t planes = std::accumulate(bit_counts.begin(), bit_counts.end(), 16 * m);
  const int64_t most_slices = std::min(tiles, planes * tiles / kPlanesPerSlice);
  const Split split(m, kFewestQueries, kMostQueries, most_slices, team.threads());
  Selection selection(request, m, split.slices);
  team.run(m ? split.tasks() : 0, [&](int64_t task) {
    // The longest lists go first, so that the threads end together.
    const int64_t block = split.blocks - 1 - task / split.slices, slice = task % split.slices;
    const int64_t first = part_start(m, split.blocks, block);
    const int64_t end = part_start(m, split.blocks, block + 1);
    std::vector<QueryScan> scans;
    scans.reserve(end - first);
    for (int64_t i = first; i < end; ++i) {
      scans.emplace_back(kernel, rows, queries, order[i], bit_counts[order[i]], request,
                         selection.of(order[i], slice));
    }
    // A slice is every so-manyth tile. It starts at rows like the queries, the likeliest to be
    // near.
    const int32_t* counts = rows.bit_counts;
    const int64_t like =
        std::lower_bound(counts, counts + rows.count, bit_counts[order[first]]) - counts;
    const int64_t own = ceil_div(tiles - slice, split.slices);
    alignas(sizeof(Plane)) Plane sum[kMostDigits + 1];
    for (int64_t step = 0; step < own; ++step) {
      if (step % 16 == 15 && team.stopped()) return;
      const int64_t tile = (like / kTileRows / split.slices + step) % own * split.slices + slice;
      const int64_t last = std::min(rows.count, (tile + 1) * kTileRows) - 1;
      const TileBounds bounds{counts[tile * kTileRows], counts[last], rows.lowest_ids[tile]};
      uint64_t allowed = 0;
      for (uint64_t word : rows.allowed[tile].words) allowed |= word;
      if (!allowed) continue;
      const Plane* tile_planes = rows.planes + tile * queries.planes();
      int64_t added = 0;
      for (QueryScan& query : scans) added += query.visit(tile, tile_planes, bounds, sum);
      selection.count(added);
    }
  });
  return selection.finish(team);
}

}  // namespace surefoot::bits
