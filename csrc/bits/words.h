// Rows as 64-bit words. These are static, so that each file keeps its own instruction set's copy.
#pragma once

#include <cstdint>
#include <cstring>

namespace surefoot::bits {

// The word at byte `at` of a row. Bytes past the row's end read as zeros.
static inline uint64_t word_at(const uint8_t* row, int64_t at, int64_t bytes) {
  uint64_t word = 0;
  if (at + 8 <= bytes) {
    std::memcpy(&word, row + at, 8);
  } else {
    for (int64_t i = bytes - 1; i >= at; --i) word = word << 8 | row[i];
  }
  return word;
}

// For processors that may have no instruction for it.
static inline int count_ones(uint64_t word) {
  word -= word >> 1 & 0x5555555555555555;
  word = (word & 0x3333333333333333) + (word >> 2 & 0x3333333333333333);
  return int(((word + (word >> 4)) & 0x0f0f0f0f0f0f0f0f) * 0x0101010101010101 >> 56);
}

// Calls visit(i) for each bit i that is set, lowest first.
template <class Visit>
static inline void for_each_one(uint64_t word, Visit visit) {
  for (; word; word &= word - 1) {
#if defined(__GNUC__)
    visit(__builtin_ctzll(word));
#else
    visit(count_ones(~word & (word - 1)));
#endif
  }
}

}  // namespace surefoot::bits
