// Python bindings of the cell bound, the prefix bound, and the scan that uses them.
#include <algorithm>

#include "bounds.h"
#include "module.h"
#include "scan.h"

namespace surefoot {
namespace {

using RowArrays = std::tuple<Array<const int32_t>, Array<uint32_t>, Array<float>, Array<float>>;
using QueryArrays = std::tuple<Array<uint32_t>, Array<int32_t>, Array<float>>;
using CellArrays =
    std::tuple<Array<const int32_t>, Array<const float>, Array<const int32_t>, Array<const double>>;
using VectorArrays =
    std::tuple<Array<const double>, int64_t, std::optional<Array<const double>>, double, bool>;
using WholeArrays = std::tuple<Array<const uint8_t>, int64_t, Array<const float>,
                               Array<const float>, QueryArrays, int64_t>;

Panels panels_of(Array<const double> values, int64_t dims, int64_t columns) {
  return {sized(values, ceil_div(columns, kPanelColumns) * dims * kPanelColumns), columns};
}

void bind_least_keys(const Kernel& kernel, nb::handle queries, int measure,
                     Array<const double> centres, Array<const double> radii,
                     Array<const double> inverse_gaps, Array<const double> gains, Array<float> out,
                     Array<int32_t> homes, int threads) {
  const Borrowed borrowed(queries);
  const Matrix q = borrowed.matrix();
  const int64_t count = int64_t(radii.size());
  require(count > 0, "there are no cells");
  const Cells cells{
      panels_of(centres, q.dims, count), radii.data(),
      sized(inverse_gaps, Measure(measure) == Measure::kProduct ? count : count * count)};
  released(threads, [&](Team& team) {
    least_keys(kernel, q, Measure(measure), cells, sized(gains, q.rows), sized(out, q.rows * count),
               sized(homes, q.rows), team);
  });
}

void bind_project(const Kernel& kernel, nb::handle vectors,
                  std::optional<Array<const int32_t>> positions, int measure,
                  Array<const double> centre, double scale, Array<const double> axes,
                  Array<const double> tail, Array<double> out, int threads) {
  const Borrowed borrowed(vectors);
  const Matrix x = borrowed.matrix();
  const int64_t count = positions ? int64_t(positions->size()) : x.rows,
                width = int64_t(tail.size());
  released(threads, [&](Team& team) {
    project(kernel, x, positions ? positions->data() : nullptr, count, Measure(measure),
            {sized(centre, x.padded()), scale, 0}, panels_of(axes, x.dims, width), tail.data(),
            sized(out, count * (width ? width : x.padded())), team);
  });
}

WholeRows whole_rows(const WholeArrays& arrays, Measure measure, int64_t tiles, int64_t queries) {
  const auto& [codes, dims, bias, factors, query_arrays, most] = arrays;
  const auto& [query_codes, start, query_factors] = query_arrays;
  const Format plain{measure, 16, {}, 0};
  const WholeRows whole{
      reinterpret_cast<const char*>(codes.data()),
      dims,
      int64_t(codes.size()) / (tiles * kTileRows * dims),
      sized(bias, tiles * kTileRows),
      reinterpret_cast<const Tile*>(sized(factors, tiles * sizeof(Tile) / sizeof(float))),
      packed_queries(plain, plain.words(dims), query_codes, start, query_factors),
      most};
  require((whole.code_bytes == 1 || whole.code_bytes == 2) && whole.queries.count == queries,
          "wrong packed shape");
  return whole;
}

nb::tuple bind_shortlist(const Kernel& kernel, const Format& format, RowArrays row_arrays,
                         VectorArrays vector_arrays, int64_t k, int64_t capacity, float caution,
                         Array<const float> lower_bounds, std::optional<FilterArrays> filter,
                         CellArrays cell_arrays, std::optional<WholeArrays> whole_arrays,
                         Array<int64_t> read, int threads) {
  const PackedRows rows = std::apply(packed_rows, row_arrays);
  const int64_t m = int64_t(lower_bounds.size()), tiles = ceil_div(rows.count, kTileRows);
  Request request{k, capacity, caution, lower_bounds.data(), nullptr};
  if (filter) {
    const auto& [groups, named, inside] = *filter;
    request.filter = {sized(groups, tiles * kTileRows), sized(named, m), inside};
  }
  const auto& [edges, least, homes, offsets] = cell_arrays;
  const int64_t count = int64_t(edges.size()) - 1;
  const CellVisits cells{count, edges.data(), sized(least, m * count), sized(homes, m),
                         sized(offsets, m)};
  const auto& [queries, dims, centres, grid, from_keys] = vector_arrays;
  const int64_t padded = ceil_div(dims, kPartials) * kPartials;
  const Vectors vectors{{reinterpret_cast<const char*>(sized(queries, m * padded)), m, dims,
                         8 * padded, 8, Element::kF64},
                        centres ? sized(*centres, count * padded) : nullptr,
                        grid,
                        from_keys};
  require(count > 0 && cells.edges[count] == tiles && rows.words == format.words(dims),
          "wrong packed shape");
  std::optional<WholeRows> whole;
  if (whole_arrays) whole = whole_rows(*whole_arrays, format.measure, tiles, m);
  Shortlist out = released(threads, [&](Team& team) {
    return pruned_shortlist(kernel, format, rows, vectors, request, cells,
                            whole ? &*whole : nullptr,
                            reinterpret_cast<RowsRead*>(sized(read, 2 * m)), team);
  });
  return nb::make_tuple(to_numpy(out.starts), to_numpy(out.counts), to_numpy(out.rows),
                        to_numpy(out.upper_bounds), to_numpy(out.thresholds));
}

}  // namespace

void bind_pruned_scan(nb::module_& module) {
  module.attr("PANEL_COLUMNS") = kPanelColumns;
  module.def("least_keys", bind_least_keys);
  module.def("project", bind_project);
  module.def("pruned_shortlist", bind_shortlist);
}

}  // namespace surefoot
