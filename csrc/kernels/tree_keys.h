// The exact formula on a k-d tree's leaves and boxes. Each instruction set's file compiles it.
#pragma once

#include "inline.h"
#include "row_math.h"

namespace surefoot {
namespace {

SUREFOOT_INLINE uint32_t lanes_up_to(Doubles keys, double limit) {
#if defined(__GNUC__) && defined(__AVX512F__)
  return _mm512_cmp_pd_mask(keys, _mm512_set1_pd(limit), _CMP_LE_OQ);
#elif defined(__GNUC__) && defined(__AVX2__)
  return uint32_t(_mm256_movemask_pd(_mm256_cmp_pd(keys, _mm256_set1_pd(limit), _CMP_LE_OQ)));
#elif defined(__GNUC__)
  return uint32_t(keys[0] <= limit) | uint32_t(keys[1] <= limit) << 1;
#else
  return keys <= limit;
#endif
}

template <Measure M>
SUREFOOT_INLINE Doubles term_of(Doubles q, Doubles x) {
  if constexpr (M == Measure::kProduct) return q * x;
  if constexpr (M == Measure::kSquared) return (q - x) * (q - x);
  return larger(q - x, x - q);
}

// In up to kPartials dimensions each partial sum is one term, and adding the zeros changes no key.
template <Measure M, int kDims, int kFirst = 0, int kCount = kPartials, class Term>
SUREFOOT_INLINE Doubles key_of_terms(Term term) {
  constexpr int kHalf = kCount / 2;
  Doubles sum;
  if constexpr (kCount == 1) {
    sum = term(kFirst);
  } else {
    sum = key_of_terms<M, kDims, kFirst, kHalf>(term);
    if constexpr (kFirst + kHalf < kDims) {
      const Doubles rest = key_of_terms<M, kDims, kFirst + kHalf, kHalf>(term);
      sum = M == Measure::kChebyshev ? larger(sum, rest) : sum + rest;
    }
  }
  return M == Measure::kProduct && kCount == kPartials ? 0.0 - sum : sum;
}

template <Measure M, int kDims, bool kBoxes>
uint32_t keys_up_to(const double* __restrict query, const double* __restrict values, double limit,
                    double* __restrict out) {
  constexpr int kCount = kBoxes ? kFanout : kLeafRows;
  uint32_t mask = 0;
  for (int at = 0; at < kCount; at += kDoubles) {
    const Doubles keys = key_of_terms<M, kDims>([&](int dim) {
      const Doubles q = query[dim] - Doubles{}, x = read(values + dim * kCount + at);
      if constexpr (!kBoxes) return term_of<M>(q, x);
      const Doubles high = read(values + (kDims + dim) * kCount + at);
      if constexpr (M == Measure::kProduct) return larger(q * x, q * high);
      return term_of<M>(q, smaller(larger(q, x), high));
    });
    memcpy(out + at, &keys, sizeof keys);
    mask |= lanes_up_to(keys, limit) << at;
  }
  if constexpr (kBoxes) {
    const double lowest = smaller(smaller(smaller(out[0], out[1]), smaller(out[2], out[3])),
                                  smaller(smaller(out[4], out[5]), smaller(out[6], out[7])));
    for (int at = 0; at < kCount; at += kDoubles) {
      mask |= lanes_up_to(read(out + at), lowest) << (kCount + at);
    }
  }
  return mask;
}

template <Measure M, int kDims = kMostTreeDims>
TreeKeys tree_keys_of(int dims) {
  if constexpr (kDims > 1) {
    if (dims < kDims) return tree_keys_of<M, kDims - 1>(dims);
  }
  return {keys_up_to<M, kDims, true>, keys_up_to<M, kDims, false>};
}

TreeKeys tree_keys(Measure measure, int dims) {
  switch (measure) {
    case Measure::kProduct:
      return tree_keys_of<Measure::kProduct>(dims);
    case Measure::kManhattan:
      return tree_keys_of<Measure::kManhattan>(dims);
    case Measure::kChebyshev:
      return tree_keys_of<Measure::kChebyshev>(dims);
    default:
      return tree_keys_of<Measure::kSquared>(dims);
  }
}

// The ranks of kGroups times eight keys from `first` on.
template <int kGroups>
SUREFOOT_INLINE void rank_some(const double* keys, int count, int first, int64_t* out) {
#if defined(__GNUC__)
  typedef int64_t Counts __attribute__((vector_size(sizeof(Doubles))));
#else
  using Counts = int64_t;
#endif
  constexpr int kVectors = kGroups * 8 / kDoubles;
  Counts lower[kVectors] = {};
  for (int other = 0; other < count; ++other) {
    const Doubles key = keys[other] - Doubles{};
    for (int v = 0; v < kVectors; ++v) {
      lower[v] = key < read(keys + first + v * kDoubles) ? lower[v] + 1 : lower[v];
    }
  }
  memcpy(out + first, lower, sizeof lower);
}

void ranks(const double* keys, int count, int64_t* out) {
  int first = 0;
  if constexpr (kDoubles == 8) {
    for (; count - first > 24; first += 32) rank_some<4>(keys, count, first, out);
    if (count - first > 16) return rank_some<3>(keys, count, first, out);
  }
  for (; count - first > 8; first += 16) rank_some<2>(keys, count, first, out);
  if (first < count) rank_some<1>(keys, count, first, out);
}

}  // namespace
}  // namespace surefoot
