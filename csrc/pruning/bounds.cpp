#include "bounds.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "../prefetch.h"

namespace surefoot {
namespace {

// These match surefoot._protocols.pruning.
constexpr double kCellMargin = 0x1p-30, kCellTiny = 0x1p-1000, kTailMargin = 0x1p-27;
constexpr double kHuge = 0x1p126, kTiny = 0x1p-60;

constexpr int64_t kTermsPerTask = 1 << 20;
// So many vectors share each panel while it is in the cache.
constexpr int64_t kBlockVectors = 16;

// Calls load(i, values), and later use(i, values, sums) with the vector's sum for every column.
template <class Load, class Use>
void against_panels(const Kernel& kernel, Measure measure, const Matrix& shape, int64_t count,
                    const Panels& panels, Team& team, Load load, Use use) {
  const int64_t padded = shape.padded(),
                width = ceil_div(panels.columns, kPanelColumns) * kPanelColumns;
  const int64_t piece =
      ceil_div(kTermsPerTask, kBlockVectors * padded * (width + kPanelColumns)) * kBlockVectors;
  team.run(ceil_div(count, piece), [&](int64_t task) {
    std::vector<double> values(kBlockVectors * padded), sums(kBlockVectors * width + 1);
    const int64_t end = std::min(count, (task + 1) * piece);
    for (int64_t first = task * piece; first < end; first += kBlockVectors) {
      const int64_t size = std::min(kBlockVectors, end - first);
      for (int64_t i = 0; i < size; ++i) load(first + i, &values[i * padded]);
      for (int64_t column = 0; column < width; column += kPanelColumns) {
        for (int64_t i = 0; i < size; i += kPanelVectors) {
          double some[kPanelVectors][kPanelColumns];
          kernel.pruning.panel_sums(measure, &values[i * padded], padded,
                                    panels.values + column * shape.dims, shape.dims, some[0]);
          for (int v = 0; v < kPanelVectors; ++v) {
            std::copy_n(some[v], kPanelColumns, &sums[(i + v) * width + column]);
          }
        }
      }
      for (int64_t i = 0; i < size; ++i) use(first + i, &values[i * padded], &sums[i * width]);
    }
  });
}

constexpr double kDown = 1 - kCellMargin, kUp = 1 + kCellMargin;

// The place of the least of the values times `sign`.
int64_t best_of(const double* values, int64_t count, double sign) {
  double least[4] = {sign * values[0], sign * values[0], sign * values[0], sign * values[0]};
  for (int64_t c = 0; c < count; ++c) least[c % 4] = std::min(least[c % 4], sign * values[c]);
  const double best = sign * std::min({least[0], least[1], least[2], least[3]});
  return std::find(values, values + count - 1, best) - values;
}

void round_down(const double* __restrict keys, double gain, int64_t count, float* __restrict out) {
  for (int64_t c = 0; c < count; ++c) {
    const double key = keys[c] * gain < kHuge ? keys[c] * gain : kHuge;
    const double lower = key - std::fabs(key) * 0x1p-22 - kTiny;
    out[c] = float(lower > -kHuge ? lower : -std::numeric_limits<double>::infinity());
  }
}

// Each of these turns a query's sums with the centres into least keys.
void euclidean_bounds(const Cells& cells, int64_t home, double* __restrict keys) {
  const int64_t count = cells.centres.columns;
  const double own = keys[home] * kUp + kCellTiny;
  const double *radii = cells.radii, *inverse_gaps = cells.inverse_gaps + home * count;
  const auto larger = [](double a, double b) { return a > b ? a : b; };
  for (int64_t c = 0; c < count; ++c) {
    const double key = larger(keys[c] * kDown - kCellTiny, 0), radius = radii[c];
    const double plane = (key - own - 4 * kCellMargin * radius * radius) * inverse_gaps[c] / 2;
    const double distance = larger(larger(std::sqrt(key) - radius, plane), 0);
    keys[c] = distance * distance * kDown - kCellTiny;
  }
}

void metric_bounds(const Cells& cells, int64_t home, double* keys) {
  const double own = keys[home] * kUp;
  for (int64_t c = 0; c < cells.centres.columns; ++c) {
    const double key = keys[c] * kDown, radius = cells.radii[c];
    const double plane = (key - own) / 2 - 2 * kCellMargin * radius;
    keys[c] = std::max(key - radius, plane) * kDown - kCellTiny;
  }
}

void product_bounds(const Cells& cells, double length, double* keys) {
  for (int64_t c = 0; c < cells.centres.columns; ++c) {
    const double reach =
        cells.radii[c] + 4 * kCellMargin * (cells.inverse_gaps[c] + cells.radii[c]);
    keys[c] = -keys[c] - length * reach - kCellTiny;
  }
}

}  // namespace

void least_keys(const Kernel& kernel, const Matrix& queries, Measure measure, const Cells& cells,
                const double* gains, float* out, int32_t* homes, Team& team) {
  const int64_t count = cells.centres.columns, padded = queries.padded();
  const auto load = [&](int64_t i, double* values) {
    kernel.load(queries, i, measure == Measure::kChord, values);
  };
  const auto use = [&](int64_t i, const double* values, double* keys) {
    const bool product = measure == Measure::kProduct;
    const int64_t home = product ? best_of(keys, count, -1) : best_of(keys, count, 1);
    homes[i] = int32_t(home);
    if (product) {
      product_bounds(cells, std::sqrt(squared_length(kernel, values, padded)), keys);
    } else if (measure == Measure::kManhattan || measure == Measure::kChebyshev) {
      metric_bounds(cells, home, keys);
    } else {
      euclidean_bounds(cells, home, keys);
    }
    round_down(keys, gains[i], count, out + i * count);
  };
  against_panels(kernel, measure, queries, queries.rows, cells.centres, team, load, use);
}

void project(const Kernel& kernel, const Matrix& vectors, const int32_t* positions, int64_t count,
             Measure measure, const Normalization& normalization, const Panels& axes,
             const double* tail, double* out, Team& team) {
  const int64_t width = axes.columns, padded = vectors.padded();
  const auto load = [&](int64_t i, double* values) {
    if (positions && i + 4 < count) prefetch_row(vectors, positions[i + 4]);
    kernel.load(vectors, positions ? positions[i] : i, measure == Measure::kChord, values);
    kernel.centre(values, normalization.centre, normalization.scale, padded);
  };
  const auto use = [&](int64_t i, const double* values, const double* kept) {
    if (!width) return void(std::copy_n(values, padded, out + i * padded));
    const double whole = squared_length(kernel, values, padded) * (1 + kTailMargin);
    const int64_t rounded = ceil_div(width, kPartials) * kPartials;
    const double rest = std::sqrt(whole - squared_length(kernel, kept, rounded) + 0x1p-900);
    for (int64_t j = 0; j < width; ++j) out[i * width + j] = kept[j] + rest * tail[j];
  };
  against_panels(kernel, Measure::kProduct, vectors, count, axes, team, load, use);
}

}  // namespace surefoot
