// Drives the search of binary rows without Python, for an emulator and for sanitizers.
//
// For every kernel that this processor has, the bit-sliced scan and the direct comparison must both
// give the answers of a loop over single bits. It prints each kernel's name as it passes.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <numeric>

#include "bits/search.h"
#include "dispatch.h"
#include "split.h"

using namespace surefoot;

namespace {

constexpr int64_t kRows = 1100, kQueries = 20, kNeighbours = 5;

std::vector<uint8_t> sparse_bytes(int64_t count) {
  std::vector<uint8_t> out(count);
  uint64_t state = uint64_t(count);
  for (uint8_t& value : out) {
    state = state * 6364136223846793005u + 1442695040888963407u;
    value = uint8_t(state >> 56 & state >> 40);
  }
  return out;
}

int ones(unsigned byte) { return byte ? int(byte & 1) + ones(byte >> 1) : 0; }

bits::Found plainly(const bits::Rows& rows, bits::Measure measure) {
  bits::Found out;
  for (int64_t query = 0; query < kQueries; ++query) {
    std::vector<std::pair<double, int64_t>> all;
    for (int64_t row = 0; row < rows.count; ++row) {
      int differing = 0, either = 0;
      for (int64_t at = 0; at < rows.bytes; ++at) {
        differing += ones(rows[query][at] ^ rows[row][at]);
        either += ones(rows[query][at] | rows[row][at]);
      }
      const int over = measure == bits::Measure::kJaccard ? std::max(either, 1) : 1;
      all.emplace_back(double(differing) / over, row);
    }
    std::sort(all.begin(), all.end());
    for (int64_t i = 0; i < kNeighbours; ++i) {
      out.keys.push_back(all[i].first);
      out.ids.push_back(all[i].second);
    }
  }
  return out;
}

bool agrees(const bits::Kernel& kernel, int64_t bytes, bits::Measure measure) {
  const std::vector<uint8_t> data = sparse_bytes(kRows * bytes);
  const bits::Rows rows{data.data(), kRows, bytes, bytes};
  const bits::Rows queries{data.data(), kQueries, bytes, bytes};
  const std::vector<double> limits(kQueries, INFINITY);
  const bits::Request request{measure, kNeighbours, limits.data(), -1, nullptr, nullptr, false};
  Team team(3, nullptr);

  std::vector<int64_t> ids(kRows);
  std::iota(ids.begin(), ids.end(), 0);
  const std::vector<int64_t> starts(kQueries, 0), lengths(kQueries, kRows);
  const bits::Found direct = bits::compare(kernel, rows, ids.data(), nullptr, queries,
                                           {starts.data(), lengths.data(), nullptr}, request, team);

  std::vector<int32_t> counts(kRows);
  bits::count_bits(kernel, rows, counts.data(), team);
  std::stable_sort(ids.begin(), ids.end(), [&](auto a, auto b) { return counts[a] < counts[b]; });
  std::sort(counts.begin(), counts.end());
  const std::vector<int32_t> order(ids.begin(), ids.end());
  const int64_t tiles = ceil_div(kRows, bits::kTileRows);
  std::vector<bits::Plane> planes(tiles * rows.planes()), allowed(tiles);
  std::vector<int64_t> lowest(tiles, kRows);
  for (int64_t i = 0; i < kRows; ++i) {
    const int64_t tile = i / bits::kTileRows;
    allowed[tile].words[i % bits::kTileRows / 64] |= uint64_t{1} << i % 64;
    lowest[tile] = std::min(lowest[tile], ids[i]);
  }
  bits::slice(kernel, rows, order.data(), planes.data(), team);
  const bits::Sliced sliced{planes.data(), kRows,         counts.data(),
                            ids.data(),    lowest.data(), allowed.data()};
  const bits::Found scanned = bits::scan(kernel, sliced, queries, request, team);

  const bits::Found expected = plainly(rows, measure);
  return direct.keys == expected.keys && direct.ids == expected.ids &&
         scanned.keys == expected.keys && scanned.ids == expected.ids;
}

}  // namespace

int main() {
  for (const Kernel* kernel : supported_kernels()) {
    for (int64_t bytes : {1, 8, 21, 128}) {
      for (bits::Measure measure : {bits::Measure::kHamming, bits::Measure::kJaccard}) {
        if (agrees(bits::kernel_for(kernel->name), bytes, measure)) continue;
        std::printf("%s: FAILED: rows of %d bytes\n", kernel->name, int(bytes));
        return 1;
      }
    }
    std::printf("%s\n", kernel->name);
  }
}
