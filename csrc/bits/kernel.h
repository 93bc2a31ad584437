// What the search of binary rows needs from an instruction set.
//
// The scan is bit-sliced. A plane holds one bit of each of a tile's rows, so the planes of the bits
// that a query has set add up to the number of bits that it has in common with each row. A
// carry-save adder takes about two instructions for a plane, and the other planes are never read.
#pragma once

#include <cstdint>

namespace surefoot::bits {

constexpr int kPlaneWords = 8, kTileRows = 64 * kPlaneWords;
// A query's list of planes is padded to a multiple of this, with a plane of zeros.
constexpr int kPlanesAtOnce = 8;
// A sum has one of these numbers of binary digits, and a carry above them.
constexpr int kSumDigits[] = {6, 8, 10, 12, 16, 24};
constexpr int kSumSizes = sizeof kSumDigits / sizeof *kSumDigits, kMostDigits = 24;

constexpr int64_t kKeyScale = 1 << 20;

struct Plane {
  uint64_t words[kPlaneWords];
};

// Adds the planes at `count` byte offsets in a tile to `start`. Writes the sum's digits, lowest
// first, and then its carry, to `sum`. Returns whether any row has carried.
using AddPlanes = bool (*)(const Plane* tile, const uint32_t* offsets, int64_t count,
                           uint32_t start, Plane* sum);

struct Kernel {
  AddPlanes add[kSumSizes];
  // Writes 64 planes for every 8 bytes of a row, or part of them. Absent rows read as zeros.
  void (*slice)(const uint8_t* const* rows, int count, int64_t bytes, Plane* tile);
  // Counts the bits in which each row differs from the query, and, unless `either` is null, those
  // that are set in either.
  void (*compare)(const uint8_t* query, const uint8_t* const* rows, int count, int64_t bytes,
                  int64_t* differing, int64_t* either);
  // How many of these rows, from the first on, have keys above bound / kKeyScale.
  int64_t (*count_far)(const uint8_t* query, const uint8_t* rows, int64_t count, int64_t bytes,
                       int64_t stride, bool jaccard, int64_t bound);
};

extern const Kernel kPortable, kAvx2, kAvx512, kNeon;

}  // namespace surefoot::bits
