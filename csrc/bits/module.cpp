// Python bindings of the search over binary rows. The callers allocate the planes.
#include "module.h"

#include <nanobind/stl/optional.h>

#include <algorithm>

#include "../bindings.h"
#include "../split.h"
#include "search.h"

namespace surefoot {
namespace {

using bits::Plane;

class BorrowedRows {
 public:
  explicit BorrowedRows(nb::handle array) : borrowed_(array) {
    const Matrix matrix = borrowed_.matrix();
    require(matrix.element == Element::kU8 && (matrix.dim_stride == 1 || matrix.dims == 1),
            "a binary row must be consecutive bytes");
    rows = {reinterpret_cast<const uint8_t*>(matrix.data), matrix.rows, matrix.dims,
            matrix.row_stride};
  }

  bits::Rows rows;

 private:
  const Borrowed borrowed_;
};

// What a search is asked, with the arrays that keep it alive.
struct Asked {
  int measure;
  int64_t k;
  Array<const double> limits;
  int64_t room;
  std::optional<Array<const int32_t>> groups, named;
  bool inside;

  bits::Request request(int64_t rows, int64_t queries) const {
    require(k > 0 && bool(groups) == bool(named), "wrong request");
    return {bits::Measure(measure),
            k,
            sized(limits, queries),
            room,
            groups ? sized(*groups, rows) : nullptr,
            named ? sized(*named, queries) : nullptr,
            inside};
  }
};

// (counts, keys, ids), or None if there are more than the request has room for.
template <class Work>
nb::object found(int threads, Work work) {
  try {
    bits::Found out = released(threads, work);
    return nb::make_tuple(to_numpy(out.counts), to_numpy(out.keys), to_numpy(out.ids));
  } catch (const bits::NoRoom&) {
    return nb::none();
  }
}

void check_positions(const Array<const int32_t>& positions, int64_t rows) {
  require(std::all_of(positions.data(), positions.data() + positions.size(),
                      [&](int32_t row) { return row >= 0 && row < rows; }),
          "a list names a row that does not exist");
}

nb::object compare(const Kernel& kernel, nb::handle rows, Array<const int64_t> ids,
                   std::optional<Array<const bool>> allowed, nb::handle queries,
                   Array<const int64_t> starts, Array<const int64_t> counts,
                   std::optional<Array<const int32_t>> listed, const Asked& asked, int threads) {
  const BorrowedRows x(rows), q(queries);
  const int64_t n = x.rows.count, m = q.rows.count, length = listed ? int64_t(listed->size()) : n;
  require(x.rows.bytes == q.rows.bytes, "wrong shape");
  const bits::Ranges ranges{sized(starts, m), sized(counts, m), listed ? listed->data() : nullptr};
  for (int64_t i = 0; i < m; ++i) {
    const int64_t start = ranges.starts[i], count = ranges.counts[i];
    require(start >= 0 && count >= 0 && start <= length - count, "a range lies outside its list");
  }
  if (listed) check_positions(*listed, n);
  return found(threads, [&](Team& team) {
    return bits::compare(bits::kernel_for(kernel.name), x.rows, sized(ids, n),
                         allowed ? sized(*allowed, n) : nullptr, q.rows, ranges,
                         asked.request(n, m), team);
  });
}

nb::object scan(const Kernel& kernel, Array<const uint64_t> planes, Array<const int32_t> bit_counts,
                Array<const int64_t> ids, Array<const int64_t> lowest_ids,
                Array<const uint64_t> allowed, nb::handle queries, const Asked& asked,
                int threads) {
  const BorrowedRows q(queries);
  const int64_t n = int64_t(ids.size()), tiles = ceil_div(n, bits::kTileRows);
  require(8 * q.rows.bytes >> bits::kMostDigits == 0, "the rows are too wide");
  const bits::Sliced rows{
      reinterpret_cast<const Plane*>(sized(planes, tiles * q.rows.planes() * bits::kPlaneWords)),
      n,
      sized(bit_counts, n),
      ids.data(),
      sized(lowest_ids, tiles),
      reinterpret_cast<const Plane*>(sized(allowed, tiles * bits::kPlaneWords))};
  return found(threads, [&](Team& team) {
    return bits::scan(bits::kernel_for(kernel.name), rows, q.rows, asked.request(n, q.rows.count),
                      team);
  });
}

void count_bits(const Kernel& kernel, nb::handle rows, Array<int32_t> out, int threads) {
  const BorrowedRows x(rows);
  released(threads, [&](Team& team) {
    bits::count_bits(bits::kernel_for(kernel.name), x.rows, sized(out, x.rows.count), team);
  });
}

void slice(const Kernel& kernel, nb::handle rows, Array<const int32_t> order, Array<uint64_t> out,
           int threads) {
  const BorrowedRows x(rows);
  const int64_t planes = ceil_div(x.rows.count, bits::kTileRows) * x.rows.planes();
  check_positions(order, x.rows.count);
  released(threads, [&](Team& team) {
    bits::slice(bits::kernel_for(kernel.name), x.rows, sized(order, x.rows.count),
                reinterpret_cast<Plane*>(sized(out, planes * bits::kPlaneWords)), team);
  });
}

void unpack(nb::handle rows, Array<const uint8_t> weights, Array<uint8_t> out, int threads) {
  const BorrowedRows x(rows);
  const int64_t n = x.rows.count;
  released(threads, [&](Team& team) {
    bits::unpack(x.rows, sized(weights, n), sized(out, 8 * n * x.rows.bytes), team);
  });
}

void least_scores(Array<const int32_t> row_counts, Array<const uint8_t> weights,
                  Array<const int32_t> query_counts, Array<const double> keys, Array<double> out,
                  int threads) {
  const int64_t count = int64_t(row_counts.size()), m = int64_t(query_counts.size());
  released(threads, [&](Team& team) {
    double* at_most = sized(out, 2 * m);
    bits::least_scores({count, row_counts.data(), sized(weights, count)}, m, query_counts.data(),
                       sized(keys, m), at_most, at_most + m, team);
  });
}

}  // namespace

void bind_bits(nb::module_ module) {
  using Groups = std::optional<Array<const int32_t>>;
  module.attr("TILE_ROWS") = bits::kTileRows;
  module.attr("MOST_BITS") = (1 << bits::kMostDigits) - 1;
  nb::class_<Asked>(module, "Request")
      .def(nb::init<int, int64_t, Array<const double>, int64_t, Groups, Groups, bool>());
  module.def("compare", compare);
  module.def("scan", scan);
  module.def("count_bits", count_bits);
  module.def("slice", slice);
  module.def("unpack", unpack);
  module.def("least_scores", least_scores);
}

}  // namespace surefoot
