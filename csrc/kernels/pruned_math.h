// The arithmetic of the cell bound and the prefix bound. Each instruction set's file compiles it.
#pragma once

#include "inline.h"
#include "row_math.h"

namespace surefoot {
namespace {

template <Measure M>
void panel_sums_of(const double* __restrict vectors, int64_t stride, const double* __restrict panel,
                   int64_t dims, double* __restrict out) {
  constexpr int kAcross = kDoubles == 8 ? 4 : 2;  // as many as the registers hold
  for (int first = 0; first < kPanelColumns; first += kAcross * kDoubles) {
    Doubles sums[kPanelVectors][kAcross] = {};
    for (int64_t j = 0; j < dims; ++j) {
      for (int i = 0; i < kPanelVectors; ++i) {
        const Doubles value = vectors[i * stride + j] - Doubles{};
        for (int v = 0; v < kAcross; ++v) {
          const Doubles column = read(panel + j * kPanelColumns + first + v * kDoubles);
          sums[i][v] = add_term<M>(sums[i][v], value, column);
        }
      }
    }
    for (int i = 0; i < kPanelVectors; ++i) {
      for (int v = 0; v < kAcross; ++v) {
        const Doubles sum = sums[i][v];
        memcpy(out + i * kPanelColumns + first + v * kDoubles, &sum, sizeof sum);
      }
    }
  }
}

void panel_sums(Measure measure, const double* vectors, int64_t stride, const double* panel,
                int64_t dims, double* out) {
  static constexpr decltype(panel_sums_of<Measure::kSquared>)* kByMeasure[] = {
      panel_sums_of<Measure::kSquared>, panel_sums_of<Measure::kSquared>,
      panel_sums_of<Measure::kProduct>, panel_sums_of<Measure::kManhattan>,
      panel_sums_of<Measure::kChebyshev>};
  kByMeasure[int(measure)](vectors, stride, panel, dims, out);
}

template <class Code>
void whole_products(const char* const* rows, const int16_t* const* queries, int count, int64_t dims,
                    int32_t* __restrict out) {
  for (int i = 0; i < count; ++i) {
    const Code* const row = reinterpret_cast<const Code*>(rows[i]);
    const int16_t* const query = queries[i];
    int32_t sum = 0;
    for (int64_t j = 0; j < dims; ++j) sum += int16_t(row[j]) * query[j];
    out[i] = sum;
  }
}

}  // namespace
}  // namespace surefoot
