// The loops of bits::Kernel, over one instruction set's operations. `Ops` supplies:
//
//   Bits                  a vector, which holds a whole plane or an equal part of one
//   load, store, splat    splat repeats a 64-bit word
//   both, differ, either  and, exclusive or, or
//   any                   whether a bit is set
//   add(digit, a, b)      adds a and b to the digit, and returns the carry
//   ones                  the bits that are set in a word
#pragma once

#include <type_traits>
#include <utility>

#include "../bits/kernel.h"
#include "../bits/words.h"

#if defined(_MSC_VER) && !defined(__clang__)
#define SUREFOOT_INLINE __forceinline
#else
#define SUREFOOT_INLINE inline __attribute__((always_inline))
#endif

namespace surefoot::bits {
namespace {

// Adds 2^Digit planes to the digits below `Digit`, and returns the carry into that one.
template <class Ops, int Digit>
SUREFOOT_INLINE typename Ops::Bits add_tree(const char* tile, const uint32_t* offsets,
                                            typename Ops::Bits* sum) {
  if constexpr (Digit == 0) {
    return Ops::load(tile + *offsets);
  } else {
    const auto first = add_tree<Ops, Digit - 1>(tile, offsets, sum);
    const auto second = add_tree<Ops, Digit - 1>(tile, offsets + (1 << (Digit - 1)), sum);
    return Ops::add(sum[Digit - 1], first, second);
  }
}

template <class Ops, int Digit, int Top>
SUREFOOT_INLINE void carry_into(typename Ops::Bits carry, typename Ops::Bits* sum) {
  if constexpr (Digit < Top) carry_into<Ops, Digit + 1, Top>(Ops::both(sum[Digit], carry), sum);
  sum[Digit] = Ops::differ(sum[Digit], carry);
}

template <class Ops, int... Digit>
SUREFOOT_INLINE bool add_digits(const Plane* tile, const uint32_t* offsets, int64_t count,
                                uint32_t start, Plane* out, std::integer_sequence<int, Digit...>) {
  using Bits = typename Ops::Bits;
  constexpr int kTop = sizeof...(Digit) - 1;
  static constexpr uint64_t kFilled[] = {0, ~uint64_t{0}};
  Bits carried = Ops::splat(0);
  for (size_t part = 0; part < sizeof(Plane); part += sizeof(Bits)) {
    const char* planes = reinterpret_cast<const char*>(tile) + part;
    Bits sum[] = {Ops::splat(kFilled[start >> Digit & 1])...};
    int64_t at = 0;
    for (; at + 16 <= count; at += 16) {
      carry_into<Ops, 4, kTop>(add_tree<Ops, 4>(planes, offsets + at, sum), sum);
    }
    if (at < count) carry_into<Ops, 3, kTop>(add_tree<Ops, 3>(planes, offsets + at, sum), sum);
    (Ops::store(reinterpret_cast<char*>(out + Digit) + part, sum[Digit]), ...);
    carried = Ops::either(carried, sum[kTop]);
  }
  return Ops::any(carried);
}

template <class Ops, int Size>
bool add_planes(const Plane* tile, const uint32_t* offsets, int64_t count, uint32_t start,
                Plane* sum) {
  const std::make_integer_sequence<int, kSumDigits[Size] + 1> digits;
  return add_digits<Ops>(tile, offsets, count, start, sum, digits);
}

// Transposes eight 64 x 64 matrices of bits, one in each word, by swapping ever smaller blocks.
inline void transpose(Plane* planes) {
  uint64_t low = 0xffffffff;
  for (int size = 32; size; size /= 2, low ^= low << size) {
    for (int i = 0; i < 64; i = (i + size + 1) & ~size) {
      Plane a = planes[i], b = planes[i + size];
      for (int w = 0; w < kPlaneWords; ++w) {
        const uint64_t swapped = (a.words[w] >> size ^ b.words[w]) & low;
        a.words[w] ^= swapped << size;
        b.words[w] ^= swapped;
      }
      planes[i] = a, planes[i + size] = b;
    }
  }
}

inline void slice_rows(const uint8_t* const* rows, int count, int64_t bytes, Plane* tile) {
  for (int64_t at = 0; at < bytes; at += 8, tile += 64) {
    for (int row = 0; row < kTileRows; ++row) {
      tile[row % 64].words[row / 64] = row < count ? word_at(rows[row], at, bytes) : 0;
    }
    transpose(tile);
  }
}

struct Counts {
  int64_t differing = 0, either = 0;
};

template <class Ops, bool Either>
SUREFOOT_INLINE Counts count_pair(const uint8_t* query, const uint8_t* row, int64_t bytes) {
  Counts counts;
  const auto add = [&](uint64_t q, uint64_t x) {
    counts.differing += Ops::ones(q ^ x);
    if (Either) counts.either += Ops::ones(q | x);
  };
  const int64_t whole = bytes / 8 * 8;
  for (int64_t at = 0; at < whole; at += 8) add(word_at(query + at, 0, 8), word_at(row + at, 0, 8));
  if (whole < bytes) add(word_at(query, whole, bytes), word_at(row, whole, bytes));
  return counts;
}

// Returns work(either, bytes), with both as constants if the width is a common one.
template <int Bytes = 128, class Work>
SUREFOOT_INLINE auto specialized(bool either, int64_t bytes, Work work) {
  if constexpr (Bytes < 4) {
    return either ? work(std::true_type(), bytes) : work(std::false_type(), bytes);
  } else {
    if (bytes != Bytes) return specialized<Bytes / 2>(either, bytes, work);
    const std::integral_constant<int64_t, Bytes> known;
    return either ? work(std::true_type(), known) : work(std::false_type(), known);
  }
}

template <class Ops>
void compare_rows(const uint8_t* query, const uint8_t* const* rows, int count, int64_t width,
                  int64_t* differing, int64_t* either) {
  specialized(either != nullptr, width, [=](auto with_either, auto bytes) {
    for (int i = 0; i < count; ++i) {
      const Counts counts = count_pair<Ops, decltype(with_either)::value>(query, rows[i], bytes);
      differing[i] = counts.differing;
      if (with_either) either[i] = counts.either;
    }
  });
}

template <class Ops>
int64_t count_far(const uint8_t* query, const uint8_t* rows, int64_t count, int64_t width,
                  int64_t stride, bool jaccard, int64_t bound) {
  return specialized(jaccard, width, [=](auto with_either, auto bytes) {
    const int64_t most_differing = bound / kKeyScale;
    for (int64_t i = 0; i < count; ++i) {
      const auto [differing, either] =
          count_pair<Ops, decltype(with_either)::value>(query, rows + i * stride, bytes);
      if (with_either ? differing * kKeyScale <= bound * either : differing <= most_differing) {
        return i;
      }
    }
    return count;
  });
}

template <class Ops, int... Size>
constexpr Kernel make_kernel(std::integer_sequence<int, Size...>) {
  return {{add_planes<Ops, Size>...}, slice_rows, compare_rows<Ops>, count_far<Ops>};
}

template <class Ops>
constexpr Kernel make_kernel() {
  return make_kernel<Ops>(std::make_integer_sequence<int, kSumSizes>());
}

// `add`, for instruction sets that have nothing better than two-input logic.
template <class Ops, class Bits>
SUREFOOT_INLINE Bits full_adder(Bits& digit, Bits a, Bits b) {
  const Bits odd = Ops::differ(a, b), carry = Ops::either(Ops::both(a, b), Ops::both(odd, digit));
  digit = Ops::differ(digit, odd);
  return carry;
}

}  // namespace
}  // namespace surefoot::bits
