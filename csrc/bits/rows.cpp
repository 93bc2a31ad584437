// What reads binary rows as they were given.
#include <cstring>
#include <numeric>

#include "../prefetch.h"
#include "../split.h"
#include "nearest.h"

namespace surefoot::bits {
namespace {

// Fewer bytes than this are read before another thread would wake.
constexpr int64_t kBytesPerTask = 1 << 19;
// A row costs as much as this many more bytes, and so does a query.
constexpr int64_t kRowOverhead = 32, kQueryOverhead = 4096;
constexpr int kRowsAtOnce = 64, kRowsAfterSkip = 8;
constexpr int64_t kRowsPerSkip = 1 << 12;

// Calls work(first, end) for parts of `count` items.
template <class Work>
void in_parts(int64_t count, int64_t bytes_each, Team& team, Work work) {
  const int64_t tasks = std::min(count, ceil_div(count * bytes_each, kBytesPerTask));
  team.run(tasks, [&](int64_t task) {
    work(part_start(count, tasks, task), part_start(count, tasks, task + 1));
  });
}

void prefetch_bits(const uint8_t* row, int64_t bytes) {
  for (int64_t at = 0; at < std::min<int64_t>(bytes, 256); at += 64) prefetch(row + at);
}

// Of the rows with `row` bits set, the fewest in common with the query that bring the Jaccard key
// within `key`. It walks from a guess, and returns more than either count if none do.
template <class Within>
int64_t fewest_common(int64_t query, int64_t row, int64_t guess, Within within) {
  const int64_t most = std::min(query, row);
  int64_t common = std::min(guess, most + 1);
  while (common > 0 && within(key_of(Measure::kJaccard, query, row, common - 1))) --common;
  while (common <= most && !within(key_of(Measure::kJaccard, query, row, common))) ++common;
  return common;
}

}  // namespace

const Kernel& kernel_for(const char* name) {
  if (!std::strcmp(name, "portable")) return kPortable;
#if defined(SUREFOOT_X86)
  return std::strcmp(name, "avx2") ? kAvx512 : kAvx2;
#elif defined(SUREFOOT_ARM)
  return kNeon;
#else
  return kPortable;
#endif
}

Found compare(const Kernel& kernel, const Rows& rows, const int64_t* ids, const bool* allowed,
              const Rows& queries, const Ranges& ranges, const Request& request, Team& team) {
  const int64_t m = queries.count;
  const int64_t pairs = std::accumulate(ranges.counts, ranges.counts + m, int64_t{0});
  const int64_t tasks =
      ceil_div(pairs * (rows.bytes + kRowOverhead) + m * kQueryOverhead, kBytesPerTask);
  const int64_t blocks = std::min(m, tasks);
  const int64_t slices = m ? std::min(ceil_div(team.threads(), m), ceil_div(tasks, m)) : 1;
  const bool jaccard = request.measure == Measure::kJaccard;
  const double greatest_key = jaccard ? 1 : double(8 * rows.bytes);
  Selection selection(request, m, slices);
  team.run(blocks * slices, [&](int64_t task) {
    const int64_t block = task / slices, slice = task % slices;
    const uint8_t* addresses[kRowsAtOnce];
    int64_t listed[kRowsAtOnce], differing[kRowsAtOnce], either[kRowsAtOnce] = {}, rounds = 0;
    for (int64_t i = part_start(m, blocks, block); i < part_start(m, blocks, block + 1); ++i) {
      Nearest& nearest = selection.of(i, slice);
      int64_t at = ranges.starts[i] + part_start(ranges.counts[i], slices, slice);
      const int64_t end = ranges.starts[i] + part_start(ranges.counts[i], slices, slice + 1);
      while (at < end) {
        if (++rounds % 256 == 0 && team.stopped()) return;
        if (!ranges.rows) {
          // The bound is rounded up by more than a key's own rounding.
          const double key = std::clamp(nearest.worst().key, 0.0, greatest_key);
          at += kernel.count_far(queries[i], rows[at], std::min(end - at, kRowsPerSkip), rows.bytes,
                                 rows.stride, jaccard, int64_t(key * kKeyScale) + 2);
        }
        int count = 0;
        const int64_t stop = std::min(end, at + (ranges.rows ? kRowsAtOnce : kRowsAfterSkip));
        for (; at < stop; ++at) {
          const int64_t row = ranges.rows ? ranges.rows[at] : at;
          if ((allowed && !allowed[row]) || !request.passes(i, row)) continue;
          prefetch_bits(addresses[count] = rows[row], rows.bytes);
          listed[count++] = row;
        }
        kernel.compare(queries[i], addresses, count, rows.bytes, differing,
                       jaccard ? either : nullptr);
        const int64_t before = nearest.size();
        double worst = nearest.worst().key;
        for (int j = 0; j < count; ++j) {
          const double key = key_of(request.measure, differing[j], either[j]);
          if (key > worst) continue;
          nearest.add({key, ids[listed[j]]});
          worst = nearest.worst().key;
        }
        selection.count(nearest.size() - before);
      }
    }
  });
  return selection.finish(team);
}

void count_bits(const Kernel& kernel, const Rows& rows, int32_t* out, Team& team) {
  const std::vector<uint8_t> zeros(rows.bytes);
  in_parts(rows.count, rows.bytes + kRowOverhead, team, [&](int64_t first, int64_t end) {
    const uint8_t* addresses[kRowsAtOnce];
    int64_t ones[kRowsAtOnce];
    for (; first < end; first += kRowsAtOnce) {
      const int count = int(std::min<int64_t>(kRowsAtOnce, end - first));
      for (int j = 0; j < count; ++j) addresses[j] = rows[first + j];
      kernel.compare(zeros.data(), addresses, count, rows.bytes, ones, nullptr);
      for (int j = 0; j < count; ++j) out[first + j] = int32_t(ones[j]);
    }
  });
}

void slice(const Kernel& kernel, const Rows& rows, const int32_t* order, Plane* out, Team& team) {
  const int64_t tiles = ceil_div(rows.count, kTileRows), planes = rows.planes();
  in_parts(tiles, planes * int64_t(sizeof(Plane)), team, [&](int64_t first, int64_t end) {
    const uint8_t* addresses[kTileRows];
    for (int64_t tile = first; tile < end; ++tile) {
      const int count = int(std::min<int64_t>(kTileRows, rows.count - tile * kTileRows));
      for (int j = 0; j < count; ++j) {
        prefetch_bits(addresses[j] = rows[order[tile * kTileRows + j]], rows.bytes);
      }
      kernel.slice(addresses, count, rows.bytes, out + tile * planes);
      out[(tile + 1) * planes - 1] = Plane{};
    }
  });
}

void unpack(const Rows& rows, const uint8_t* weights, uint8_t* out, Team& team) {
  uint64_t spread[256];  // a byte's bits, highest first, each in a byte of its own
  for (int value = 0; value < 256; ++value) {
    uint8_t bytes[8];
    for (int bit = 0; bit < 8; ++bit) bytes[bit] = value >> (7 - bit) & 1;
    std::memcpy(spread + value, bytes, 8);
  }
  in_parts(rows.count, 8 * rows.bytes, team, [&](int64_t first, int64_t end) {
    const int64_t bytes = rows.bytes;
    for (int64_t i = first; i < end; ++i) {
      const uint8_t* row = rows[i];
      const uint64_t weight = weights[i];
      for (int64_t at = 0; at < bytes; ++at) {
        const uint64_t word = spread[row[at]] * weight;
        std::memcpy(out + 8 * (i * bytes + at), &word, 8);
      }
    }
  });
}

void least_scores(const Weights& weights, int64_t queries, const int32_t* bit_counts,
                  const double* keys, double* at_most, double* below, Team& team) {
  in_parts(queries, 16 * weights.count, team, [&](int64_t first, int64_t end) {
    for (int64_t i = first; i < end; ++i) {
      const int64_t query = bit_counts[i];
      const double key = keys[i], clipped = std::clamp(key, 0.0, 1.0);
      const double share = (1 - clipped) / (2 - clipped);  // of the two counts' sum, in common
      at_most[i] = below[i] = std::numeric_limits<double>::infinity();
      const auto consider = [&](int64_t j) {
        const int64_t row = weights.bit_counts[j], most = std::min(query, row);
        const int64_t guess = int64_t(share * double(query + row));
        const double weight = weights.values[j];
        // The guess is rounded down, from a product whose error is far below 1.
        if (guess > most + 1 || double(guess - 1) * weight >= below[i]) return;
        int64_t common = fewest_common(query, row, guess, [&](double k) { return k <= key; });
        if (common <= most) at_most[i] = std::min(at_most[i], double(common) * weight);
        common = fewest_common(query, row, common, [&](double k) { return k < key; });
        if (common <= most) below[i] = std::min(below[i], double(common) * weight);
      };
      // Rows like the query come first, as theirs are about the least.
      const int32_t* counts = weights.bit_counts;
      const int64_t like = std::lower_bound(counts, counts + weights.count, query) - counts;
      for (int64_t j = like; j < weights.count; ++j) consider(j);
      for (int64_t j = like - 1; j >= 0; --j) consider(j);
    }
  });
}

}  // namespace surefoot::bits
