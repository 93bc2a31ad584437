#include "sort.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <memory>
#include <utility>

namespace surefoot {
namespace {

constexpr int kMostDigitBits = 11;
constexpr size_t kMostOnStack = 256;

// Each neighbour's place is the number of words below its own. A word holds the leading bits of the
// key and then the neighbour's position, so no two are equal.
template <int kMost>
void sort_by_counting(Neighbour* data, int count) {
  Neighbour given[kMost];
  int32_t words[kMost] = {}, places[kMost] = {};
  for (int i = 0; i < count; ++i) {
    given[i] = data[i];
    int64_t bits;
    std::memcpy(&bits, &data[i].key, sizeof bits);
    const int32_t leading = int32_t(bits >> 32);
    words[i] = ((leading < 0 ? leading ^ INT32_MAX : leading) & -kMost) | i;
  }
  for (int other = 0; other < count; ++other) {
    for (int i = 0; i < kMost; ++i) places[i] += words[other] < words[i];
  }
  for (int i = 0; i < count; ++i) data[places[i]] = given[i];
  for (int i = 1; i < count; ++i) {
    for (int at = i; at > 0 && data[at] < data[at - 1]; --at) std::swap(data[at], data[at - 1]);
  }
}

// A radix sort by two digits of each key's level between the least key and the greatest.
void sort_by_level(Neighbour* data, size_t count, Neighbour* spare, uint32_t* levels) {
  double low[2] = {data[0].key, data[count - 1].key}, high[2] = {low[0], low[1]};
  for (size_t i = 0; i + 1 < count; i += 2) {
    for (int j = 0; j < 2; ++j) {
      low[j] = std::min(low[j], data[i + j].key), high[j] = std::max(high[j], data[i + j].key);
    }
  }
  int bits = 1;
  while (bits < kMostDigitBits && count >> (bits + 1)) ++bits;
  const uint32_t radix = 1u << bits, mask = radix - 1;
  const double top = radix * radix - 1, least = std::min(low[0], low[1]);
  const double scale = top / (std::max(high[0], high[1]) - least);
  if (!(scale > 0 && scale <= std::numeric_limits<double>::max())) {
    return std::sort(data, data + count);
  }
  const auto level_of = [&](const Neighbour& each) {
    return uint32_t(int32_t(std::min(top, (each.key - least) * scale)));
  };

  uint32_t starts[2][1 << kMostDigitBits];
  for (uint32_t* each : starts) std::fill_n(each, radix, 0);
  for (size_t i = 0; i < count; ++i) {
    const uint32_t level = levels[i] = level_of(data[i]);
    ++starts[0][level & mask], ++starts[1][level >> bits];
  }
  for (uint32_t digit = 0, before[2] = {}; digit < radix; ++digit) {
    for (int j = 0; j < 2; ++j) before[j] += std::exchange(starts[j][digit], before[j]);
  }
  uint32_t* const high_digits = levels + count;
  for (size_t i = 0; i < count; ++i) {
    const uint32_t place = starts[0][levels[i] & mask]++;
    spare[place] = data[i];
    high_digits[place] = levels[i] >> bits;
  }
  for (size_t i = 0; i < count; ++i) data[starts[1][high_digits[i]]++] = spare[i];

  for (size_t end = 1; end < count; ++end) {
    if (!(data[end] < data[end - 1])) continue;
    const uint32_t level = level_of(data[end]);
    size_t first = end - 1;
    while (first > 0 && level_of(data[first - 1]) == level) --first;
    while (end < count && level_of(data[end]) == level) ++end;
    std::sort(data + first, data + end);
  }
}

}  // namespace

void sort_neighbours(Neighbour* data, size_t count) {
  if (count < 2) return;
  if (count <= 16) return sort_by_counting<16>(data, int(count));
  if (count <= 32) return sort_by_counting<32>(data, int(count));
  if (count <= kMostOnStack) {
    Neighbour spare[kMostOnStack];
    uint32_t levels[2 * kMostOnStack];
    return sort_by_level(data, count, spare, levels);
  }
  const std::unique_ptr<Neighbour[]> spare(new Neighbour[count]);
  const std::unique_ptr<uint32_t[]> levels(new uint32_t[2 * count]);
  sort_by_level(data, count, spare.get(), levels.get());
}

}  // namespace surefoot
