// Python bindings of the dense scan's two uses: a search of few rows, and k-means.
#include "assign.h"
#include "bindings.h"
#include "dense_search.h"
#include "nearest_row.h"
#include "sums.h"

namespace surefoot {
namespace {

void bind_dense_search(const Kernel& kernel, const Format& format, Array<const double> centre,
                       double scale, double grid, nb::handle rows, Array<const int64_t> ids,
                       Array<const int32_t> order, Array<uint32_t> codes, Array<float> bias,
                       Array<float> tiles, nb::handle queries, int64_t k, int64_t capacity,
                       std::optional<Array<const bool>> allowed, int64_t workspace,
                       Array<double> keys, Array<int64_t> nearest, Array<bool> settled,
                       int threads) {
  const Borrowed borrowed_rows(rows), borrowed_queries(queries);
  const Matrix x = borrowed_rows.matrix(), q = borrowed_queries.matrix();
  const PackedRows packed = packed_rows(order, codes, bias, tiles);
  require(x.dims == q.dims && k > 0 && x.rows > 0, "wrong shape");
  require(packed.count == x.rows && packed.words == format.words(x.dims), "wrong packed shape");
  const Normalization normalization{sized(centre, x.padded()), scale, grid};
  const Stored stored{x, sized(ids, x.rows), format.measure};
  const DenseRequest request{k, capacity, allowed ? sized(*allowed, x.rows) : nullptr, workspace};
  const DenseAnswer out{sized(keys, q.rows * k), sized(nearest, q.rows * k),
                        sized(settled, q.rows)};
  released(threads, [&](Team& team) {
    dense_search(kernel, format, normalization, stored, packed, q, request, out, team);
  });
}

bool bind_assign(const Kernel& kernel, const Format& format, nb::handle rows,
                 Array<uint32_t> row_codes, Array<int32_t> start, Array<float> factors,
                 Array<const double> terms, Array<int32_t> labels, Array<float> bounds,
                 nb::handle centres, Array<const int32_t> order, Array<uint32_t> codes,
                 Array<float> bias, Array<float> tiles, std::optional<Array<const float>> moves,
                 int64_t most_keys, int threads) {
  const Borrowed borrowed_rows(rows), borrowed_centres(centres);
  const Matrix x = borrowed_rows.matrix(), c = borrowed_centres.matrix();
  const Centres to{c, packed_rows(order, codes, bias, tiles),
                   moves ? sized(*moves, c.rows) : nullptr};
  float* own = sized(bounds, 2 * x.rows);
  const Assigned from{x,
                      packed_queries(format, to.packed.words, row_codes, start, factors),
                      sized(terms, 3 * x.rows),
                      sized(labels, x.rows),
                      own,
                      own + x.rows};
  require(x.dims == c.dims && c.rows > 0, "wrong shape");
  require(from.packed.count == x.rows && to.packed.count == c.rows, "wrong packed shape");
  return released(threads,
                  [&](Team& team) { return assign(kernel, format, from, to, most_keys, team); });
}

void bind_move(ClusterSums& sums, nb::handle rows, bool unit,
               std::optional<Array<const double>> weights, Array<const int32_t> from,
               Array<const int32_t> to, int threads) {
  const Borrowed borrowed(rows);
  const Matrix x = borrowed.matrix();
  require(x.dims + 1 == sums.columns(), "wrong shape");
  released(threads, [&](Team& team) {
    sums.move(x, unit, weights ? sized(*weights, x.rows) : nullptr, sized(from, x.rows),
              sized(to, x.rows), team);
  });
}

void bind_round(ClusterSums& sums, Array<double> totals, int threads) {
  double* out = sized(totals, sums.clusters() * sums.columns());
  released(threads, [&](Team& team) { sums.round(out, team); });
}

bool bind_means(const Kernel& kernel, Array<const double> totals, Array<const double> centres,
                bool unit, double smallest, double largest, Array<double> out, int threads) {
  require(centres.ndim() == 2 && centres.shape(1) > 0, "wrong shape");
  const int64_t clusters = int64_t(centres.shape(0)), dims = int64_t(centres.shape(1));
  return released(threads, [&](Team& team) {
    return means(kernel, sized(totals, clusters * (dims + 1)), centres.data(), clusters, dims,
                 {unit, smallest, largest}, sized(out, clusters * dims), team);
  });
}

nb::tuple bind_digits(const ClusterSums& sums) {
  int lowest;
  std::vector<int64_t> digits = sums.planes(lowest);
  const size_t clusters = size_t(sums.clusters()), columns = size_t(sums.columns());
  const size_t planes = digits.size() / (clusters * columns);
  return nb::make_tuple(lowest, to_numpy(digits, {planes, clusters, columns}));
}

nb::object bind_round_digits(int lowest, Array<const int64_t> planes, int threads) {
  require(planes.ndim() == 3 && planes.shape(0) <= kMostPlanes, "wrong shape");
  constexpr int64_t kPiece = 1 << 14;
  const int64_t size = int64_t(planes.shape(1) * planes.shape(2));
  const int count = int(planes.shape(0));
  std::vector<double> totals(size);
  released(threads, [&](Team& team) {
    team.run(count ? ceil_div(size, kPiece) : 0, [&](int64_t task) {
      for (int64_t i = task * kPiece; i < std::min(size, (task + 1) * kPiece); ++i) {
        totals[i] = round_digits(planes.data() + i, size, count, lowest);
      }
    });
  });
  return to_numpy(totals, {planes.shape(1), planes.shape(2)});
}

}  // namespace

void add_dense_bindings(nb::module_& module) {
  module.def("dense_search", bind_dense_search);
  module.def("suits_nearest_row", [](int measure, int64_t rows, int64_t dims, int64_t queries) {
    return NearestRow::suits(Measure(measure), rows, dims, queries);
  });
  module.def("assign", bind_assign);
  module.def("means", bind_means);
  module.def("round_digits", bind_round_digits);
  nb::class_<ClusterSums>(module, "ClusterSums")
      .def(nb::init<const Kernel&, int64_t, int64_t>())
      .def("move", bind_move)
      .def("round", bind_round)
      .def("digits", bind_digits);
}

}  // namespace surefoot
