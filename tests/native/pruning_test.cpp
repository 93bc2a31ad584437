// Drives the searches that skip rows without Python, for an emulator and for sanitizers. Each must
// give the answer of the formula on all rows. It prints the name of each kernel that passes.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <memory>
#include <numeric>

#include "dispatch.h"
#include "pruning/bounds.h"
#include "pruning/scan.h"
#include "pruning/tree.h"

using namespace surefoot;

namespace {

constexpr int64_t kQueries = 70, kNeighbours = 5;
// Row i belongs to the cell around 8 times the unit vector i / kCellRows.
constexpr int64_t kCells = 3, kCellRows = 2 * kTileRows, kRows = kCells * kCellRows;
constexpr int64_t kDims = 24, kWidth = 8;

struct Points {
  Points(int64_t count, int64_t dims, uint64_t state) : values(count * dims), ids(count) {
    for (int64_t i = 0; i < count * dims; ++i) {
      state = state * 6364136223846793005u + 1442695040888963407u;
      const int64_t dim = i % dims, cell = i / dims * kCells / count;
      values[i] = double(state >> 52) / (dim < kWidth - 1 ? 4096 : 40960) + 8 * (dim == cell);
    }
    std::iota(ids.begin(), ids.end(), 0);
    matrix = {
        reinterpret_cast<const char*>(values.data()), count, dims, 8 * dims, 8, Element::kF64};
  }

  std::vector<double> values;
  std::vector<int64_t> ids;
  Matrix matrix;
};

bool tree_agrees(const Kernel& kernel, Measure measure, int dims, Team& team) {
  const Points rows(9001, dims, 1), queries(kQueries, dims, 2);
  const Stored stored{rows.matrix, rows.ids.data(), measure};
  Tree tree{stored.rows.rows, dims, measure, nullptr, nullptr, nullptr};
  std::vector<double> leaves(tree.leaf_count() * tree.leaf_size());
  std::vector<double> nodes(tree_levels(tree.count).back() * tree.node_size());
  std::vector<int32_t> positions(tree.count);
  tree.leaves = leaves.data(), tree.positions = positions.data(), tree.nodes = nodes.data();
  build_tree(kernel, stored, tree, team);

  std::vector<double> limits(kQueries, INFINITY), keys(kQueries * kNeighbours);
  std::vector<int64_t> ids(keys.size());
  bool settled[kQueries];
  int64_t read = 0;
  tree_nearest(kernel, tree, queries.matrix, {limits.data(), tree.count, nullptr, {}}, kNeighbours,
               {keys.data(), ids.data()}, settled, read, team);
  const Ranked direct = compare_all(kernel, stored, queries.matrix, nullptr, tree.count,
                                    {kNeighbours, INFINITY}, team);
  return keys == direct.keys && ids == direct.ids && read < kQueries * tree.count / 2;
}

struct Packed {
  // Each cell about its entry of `centres`.
  Packed(const Kernel& kernel, const Matrix& rows, const Format& format, const double* centres,
         Team& team)
      : order(kRows),
        codes(kRows * format.words(rows.dims)),
        bias(kRows),
        tiles(kRows / kTileRows) {
    std::iota(order.begin(), order.end(), 0);
    all = {kRows, format.words(rows.dims), order.data(), codes.data(), bias.data(), tiles.data()};
    for (int64_t c = 0, first = 0; c < kCells; ++c, first += kCellRows) {
      const PackedRows cell{kCellRows,     all.words,
                            &order[first], &codes[first * all.words],
                            &bias[first],  &tiles[first / kTileRows]};
      pack_rows(kernel, rows, {centres + c * rows.dims, 1, 0}, format, cell, team);
    }
  }

  std::vector<int32_t> order;
  std::vector<uint32_t> codes;
  std::vector<float> bias;
  std::vector<Tile> tiles;
  PackedRows all;
};

// With prefixes of the first axes, about each cell's own centre.
bool scan_agrees(const Kernel& kernel, Team& team) {
  constexpr Measure kMeasure = Measure::kSquared;
  const Points rows(kRows, kDims, 1), queries(kQueries, kDims, 2);
  const std::vector<double> origin(kCells * kDims);
  const Normalization plain{origin.data(), 1, 0};
  std::vector<double> axes(kDims * kPanelColumns), centres(axes), tail(kWidth),
      own(kCells * kWidth);
  for (int64_t j = 0; j + 1 < kWidth; ++j) axes[j * kPanelColumns + j] = 1;
  for (int64_t c = 0; c < kCells; ++c) centres[c * kPanelColumns + c] = own[c * kWidth + c] = 8;
  tail.back() = 1;
  const auto prefixes = [&](const Matrix& vectors) {
    auto out = std::make_unique<Points>(vectors.rows, kWidth, 0);
    project(kernel, vectors, nullptr, vectors.rows, kMeasure, plain, {axes.data(), kWidth},
            tail.data(), out->values.data(), team);
    return out;
  };

  const Format format{kMeasure, 8, kernel.layout, 0x1p-20}, int16{kMeasure, 16, {}, 0x1p-20};
  const Packed scanned(kernel, prefixes(rows.matrix)->matrix, format, own.data(), team);
  const Packed by_word(kernel, rows.matrix, int16, origin.data(), team);
  std::vector<uint32_t> by_row(by_word.codes.size()), query_codes(kQueries * kDims / 2);
  for (int64_t i = 0; i < kRows * kDims / 2; ++i) {
    const int64_t row = i / (kDims / 2), word = i % (kDims / 2);
    by_row[i] = by_word.codes[(row / kTileRows * kDims / 2 + word) * kTileRows + row % kTileRows];
  }
  std::vector<int32_t> start(kQueries), homes(kQueries);
  std::vector<float> factors(3 * kQueries), least(kQueries * kCells), unknown(kQueries, -INFINITY);
  std::vector<double> terms(3 * kQueries), radii(kCells, 3),
      inverse_gaps(kCells * kCells, 1 / 11.4);
  const PackedQueries packed{kQueries,
                             1,
                             query_codes.data(),
                             start.data(),
                             factors.data(),
                             &factors[kQueries],
                             &factors[2 * kQueries]};
  pack_queries(kernel, queries.matrix, plain, int16, packed, terms.data(), team);
  least_keys(kernel, queries.matrix, kMeasure,
             {{centres.data(), kCells}, radii.data(), inverse_gaps.data()}, &terms[kQueries],
             least.data(), homes.data(), team);

  const int32_t edges[] = {0, 2, 4, 6};
  const WholeRows whole{reinterpret_cast<const char*>(by_row.data()),
                        kDims,
                        2,
                        by_word.bias.data(),
                        by_word.tiles.data(),
                        packed,
                        kRows};
  RowsRead read[kQueries];
  const Shortlist listed = pruned_shortlist(
      kernel, format, scanned.all, {prefixes(queries.matrix)->matrix, own.data(), 0, false},
      {kNeighbours, kRows, 1, unknown.data(), nullptr},
      {kCells, edges, least.data(), homes.data(), terms.data()}, &whole, read, team);
  const Stored stored{rows.matrix, rows.ids.data(), kMeasure};
  const Wanted wanted{kNeighbours, INFINITY};
  const Ranked ranked = rerank(kernel, stored, queries.matrix,
                               {listed.starts.data(), listed.counts.data(), listed.rows.data(),
                                listed.upper_bounds.data(), &terms[kQueries]},
                               wanted, team);
  const auto skips = [](RowsRead rows) {
    return rows.scanned == kCellRows && rows.whole < kCellRows;
  };
  return ranked.ids ==
             compare_all(kernel, stored, queries.matrix, nullptr, kRows, wanted, team).ids &&
         std::count_if(read, read + kQueries, skips) > kQueries / 2;
}

}  // namespace

int main() {
  Team team(3, nullptr);
  for (const Kernel* kernel : supported_kernels()) {
    bool passes = scan_agrees(*kernel, team);
    for (int measure = 0; measure < 5; ++measure) {
      passes &= tree_agrees(*kernel, Measure(measure), 2 + measure, team);
    }
    std::printf("%s%s\n", kernel->name, passes ? "" : ": FAILED");
    if (!passes) return 1;
  }
}
