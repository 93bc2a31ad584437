// The exact formula with a row to each lane, which needs no sum across lanes, and a cheap way to
// leave out most rows that cannot be among the best k. Each instruction set's file compiles it.
#pragma once

#include "row_math.h"

namespace surefoot {
namespace {

template <Measure M>
inline Doubles with_term(Doubles sum, double q, const double* column) {
  return add_term<M>(sum, q - Doubles{}, read(column));
}

// `Last` of the dimensions follow the `whole` ones, which are a multiple of kPartials.
template <Measure M, int Last>
void column_keys_of(const double* __restrict query, const double* __restrict strips, int64_t whole,
                    int count, double* __restrict out) {
  const auto join = [](Doubles a, Doubles b) {
    return M == Measure::kChebyshev ? larger(a, b) : a + b;
  };
  for (int row = 0; row < count; row += kDoubles) {
    const double* x = strips + row / kStripRows * kStripRows * (whole + Last) + row % kStripRows;
    Doubles s[kPartials] = {};
    for (int64_t j = 0; j < whole; j += kPartials) {
      for (int p = 0; p < kPartials; ++p) {
        s[p] = with_term<M>(s[p], query[j + p], x + (j + p) * kStripRows);
      }
    }
    for (int p = 0; p < Last; ++p) {
      s[p] = with_term<M>(s[p], query[whole + p], x + (whole + p) * kStripRows);
    }
    Doubles key = join(join(s[0], s[1]), join(s[2], s[3]));
    if (whole || Last > 4) key = join(key, join(join(s[4], s[5]), join(s[6], s[7])));
    if constexpr (M == Measure::kProduct) key = 0.0 - key;
    memcpy(out + row, &key, sizeof key);
  }
}

template <Measure M>
void column_keys_of(const double* query, const double* strips, int64_t dims, int count,
                    double* out) {
  using Keys = void (*)(const double*, const double*, int64_t, int, double*);
  static constexpr Keys kByLast[] = {
      column_keys_of<M, 0>, column_keys_of<M, 1>, column_keys_of<M, 2>, column_keys_of<M, 3>,
      column_keys_of<M, 4>, column_keys_of<M, 5>, column_keys_of<M, 6>, column_keys_of<M, 7>};
  kByLast[dims % kPartials](query, strips, dims - dims % kPartials, count, out);
}

void column_keys(Measure measure, const double* query, const double* strips, int64_t dims,
                 int count, double* out) {
  switch (measure) {
    case Measure::kSquared:
    case Measure::kChord:
      return column_keys_of<Measure::kSquared>(query, strips, dims, count, out);
    case Measure::kProduct:
      return column_keys_of<Measure::kProduct>(query, strips, dims, count, out);
    case Measure::kManhattan:
      return column_keys_of<Measure::kManhattan>(query, strips, dims, count, out);
    case Measure::kChebyshev:
      return column_keys_of<Measure::kChebyshev>(query, strips, dims, count, out);
  }
}

// Key i is in group i mod Groups. The k-th least of the groups' minima is an upper bound on the
// k-th key.
template <int Groups>
int lowest_in_groups(const double* __restrict keys, int count, int64_t k, double limit,
                     int32_t* __restrict out) {
  double minima[Groups];
  memcpy(minima, keys, sizeof minima);
  int first = Groups;
  for (; first + Groups <= count; first += Groups) {
    for (int g = 0; g < Groups; g += kDoubles) {
      const Doubles least = smaller(read(keys + first + g), read(minima + g));
      memcpy(minima + g, &least, sizeof least);
    }
  }
  for (int g = 0; first + g < count; ++g) minima[g] = smaller(keys[first + g], minima[g]);
  int64_t reaching = 0;
  for (int g = 0; g < Groups; ++g) reaching += minima[g] <= limit;
  if (reaching > k) {
    limit = -HUGE_VAL;
    for (int g = 0; g < Groups; ++g) {
      int64_t below = 0;
      for (int other = 0; other < Groups; ++other) below += minima[other] < minima[g];
      limit = larger(below < k ? minima[g] : -HUGE_VAL, limit);
    }
  }
  int open[Groups], opened = 0, kept = 0;
  for (int g = 0; g < Groups; ++g) open[opened] = g, opened += minima[g] <= limit;
  for (int at = 0; at < opened; ++at) {
    for (int i = open[at]; i < count; i += Groups) out[kept] = i, kept += keys[i] <= limit;
  }
  return kept;
}

// The number of groups is no power of two, which on a grid would put neighbours in one group.
int lowest_keys(const double* keys, int count, int64_t k, double limit, int32_t* out) {
  if (k == 1) {
    Doubles least = Doubles{} + limit;
    int i = 0;
    for (; i + kDoubles <= count; i += kDoubles) least = smaller(read(keys + i), least);
    double lanes[kDoubles];
    write(lanes, least);
    for (double lane : lanes) limit = smaller(lane, limit);
    for (; i < count; ++i) limit = smaller(keys[i], limit);
  }
  if (k <= 32 && count >= 72) return lowest_in_groups<72>(keys, count, k, limit, out);
  if (k <= 100 && count >= 136) return lowest_in_groups<136>(keys, count, k, limit, out);
  int kept = 0;
  for (int i = 0; i < count; ++i) out[kept] = i, kept += keys[i] <= limit;
  return kept;
}

}  // namespace
}  // namespace surefoot
