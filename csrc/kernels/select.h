// Selection among the upper bounds that a dense scan has stored, over an instruction set's vectors.
#pragma once

#include <float.h>
#include <math.h>

#include "../kernel.h"
#include "inline.h"

namespace surefoot {
namespace {

SUREFOOT_INLINE float higher(float a, float b) { return a > b ? a : b; }
SUREFOOT_INLINE float lower(float a, float b) { return a < b ? a : b; }

template <class Isa>
SUREFOOT_INLINE void find_top_two(const UpperBounds& bounds, TopTwo& out) {
  constexpr int kLanes = Isa::kLanes, kStrip = 4 * kLanes;
  auto first = Isa::load_floats(bounds.maxima), second = Isa::splat(-INFINITY);
  auto strip = Isa::splat(0.0f), first_strip = strip;
  for (int row = kStrip; row < bounds.rows; row += kStrip) {
    const auto maxima = Isa::load_floats(bounds.maxima + row / 4);
    strip = Isa::add(strip, Isa::splat(1.0f));
    first_strip = Isa::where_reaching(first, maxima, first_strip, strip);
    second = Isa::max(second, Isa::min(first, maxima));
    first = Isa::max(first, maxima);
  }
  const float top = Isa::highest(first);
  const unsigned lanes = Isa::reaching(first, Isa::splat(top));
  const float others = Isa::highest(Isa::where_reaching(first, Isa::splat(top), second, first));
  float strips[kLanes];
  Isa::store(strips, first_strip);
  const int lane = lowest_bit(lanes | 1u << (kLanes - 1));  // no lane reaches NaN
  const int at = int(strips[lane]) * kStrip + lane;

  const float* four = bounds.values + at;
  const float a = four[0], b = four[kLanes], c = four[2 * kLanes], d = four[3 * kLanes];
  const float ab = higher(a, b), cd = higher(c, d);
  const float beside = higher(lower(ab, cd), higher(lower(a, b), lower(c, d)));
  const int position = at + kLanes * ((a != top) * (1 + (b != top) * (1 + (c != top))));
  out = {top, lanes & (lanes - 1) ? top : higher(others, beside),
         position < bounds.rows ? position : 0};
}

template <class Isa>
void top_two(UpperBounds bounds, int64_t stride, int count, TopTwo* out) {
  for (int i = 0; i < count; ++i, bounds.values += stride, bounds.maxima += stride / 4) {
    find_top_two<Isa>(bounds, out[i]);
  }
}

template <class Isa>
int collect(const UpperBounds& bounds, float low, float high, Candidate* const out) {
  constexpr int kLanes = Isa::kLanes, kStrip = 4 * kLanes;
  const auto from = Isa::splat(low), to = Isa::splat(high);
  Candidate* end = out;
  // Strips are tested 64 at a time without a branch, as few pass and at random.
  for (int first = 0; first < bounds.rows; first += 64 * kStrip) {
    uint64_t strips = 0;
    for (int i = 0, row = first; i < 64 && row < bounds.rows; ++i, row += kStrip) {
      strips |= uint64_t(Isa::reaching(Isa::load_floats(bounds.maxima + row / 4), from) != 0) << i;
    }
    for (; strips; strips &= strips - 1) {
      const int row = first + lowest_bit(strips) * kStrip;
      uint64_t mask = 0;
      for (int at = 0; at < kStrip; at += kLanes) {
        const auto values = Isa::load_floats(bounds.values + row + at);
        mask |= uint64_t(Isa::reaching(values, from) & ~Isa::reaching(values, to)) << at;
      }
      for (; mask; mask &= mask - 1) {
        const int position = row + lowest_bit(mask);
        *end++ = {position, bounds.values[position]};
      }
    }
  }
  return int(end - out);
}

// By bisection, on the maxima alone where they are many times k.
template <class Isa>
float cut(const UpperBounds& bounds, int k) {
  constexpr int kLanes = Isa::kLanes, kStrip = 4 * kLanes, kMostSteps = 16;
  const bool coarse = k <= bounds.rows / 32;
  const float* values = coarse ? bounds.maxima : bounds.values;
  const int count = (bounds.rows + kStrip - 1) / kStrip * (coarse ? kLanes : kStrip);
  const auto finite = Isa::splat(-FLT_MAX);
  auto tops = finite, depths = finite;
  for (int at = 0; at < count; at += kLanes) {
    const auto some = Isa::load_floats(values + at);
    const auto negated = Isa::fma(some, Isa::splat(-1.0f), Isa::splat(0.0f));
    tops = Isa::max(tops, some);
    depths = Isa::max(depths, Isa::where_reaching(some, finite, negated, finite));
  }
  float low = -Isa::highest(depths), high = Isa::highest(tops);
  for (int step = 0; step < kMostSteps; ++step) {
    const float middle = low / 2 + high / 2;
    int reaching = 0;
    for (int at = 0; at < count; ++at) reaching += values[at] >= middle;
    if (reaching >= k && reaching <= k + k / 16) return middle;
    low = reaching < k ? low : middle;
    high = reaching < k ? middle : high;
  }
  return higher(low, -FLT_MAX);
}

}  // namespace
}  // namespace surefoot
