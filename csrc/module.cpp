// Python bindings. The callers allocate the packed arrays.
#include <cmath>
#include <stdexcept>

#include "bindings.h"
#include "bits/module.h"
#include "copy.h"
#include "dispatch.h"
#include "finite.h"
#include "pruning/module.h"
#include "rerank.h"
#include "shortlist.h"
#include "small_calls.h"
#include "sparse.h"
#include "split.h"

namespace surefoot {
namespace {

void bind_copy(nb::handle source, Array<uint8_t> out, int threads) {
  const Borrowed borrowed(source);
  const Matrix from = borrowed.matrix();
  char* target = reinterpret_cast<char*>(sized(out, from.rows * from.dims * borrowed.width()));
  released(threads, [&](Team& team) { copy(from, borrowed.width(), target, team); });
}

bool bind_all_finite(Array<const float> values, int threads) {
  return released(
      threads, [&](Team& team) { return all_finite(values.data(), int64_t(values.size()), team); });
}

nb::tuple to_tuple(Ranked ranked) {
  return nb::make_tuple(to_numpy(ranked.counts), to_numpy(ranked.keys), to_numpy(ranked.ids),
                        to_numpy(ranked.lowest));
}

void bind_compute_norms(const Kernel& kernel, nb::handle rows, int measure,
                        Array<const double> centre, Array<double> out, int threads) {
  const Borrowed borrowed(rows);
  const Matrix matrix = borrowed.matrix();
  released(threads, [&](Team& team) {
    compute_norms(kernel, matrix, Measure(measure), sized(centre, matrix.padded()),
                  sized(out, matrix.rows), team);
  });
}

void bind_pack_rows(const Kernel& kernel, nb::handle rows, const Format& format,
                    Array<const double> centre, double scale, double grid,
                    Array<const int32_t> order, Array<uint32_t> codes, Array<float> bias,
                    Array<float> tiles, int threads) {
  const Borrowed borrowed(rows);
  const Matrix matrix = borrowed.matrix();
  const Normalization normalization{sized(centre, matrix.padded()), scale, grid};
  const PackedRows out = packed_rows(order, codes, bias, tiles);
  require(out.words == format.words(matrix.dims), "wrong packed shape");
  released(threads,
           [&](Team& team) { pack_rows(kernel, matrix, normalization, format, out, team); });
}

void bind_pack_queries(const Kernel& kernel, nb::handle queries, const Format& format,
                       Array<const double> centre, double scale, double grid, Array<uint32_t> codes,
                       Array<int32_t> start, Array<float> factors, Array<double> terms,
                       int threads) {
  const Borrowed borrowed(queries);
  const Matrix matrix = borrowed.matrix();
  const Normalization normalization{sized(centre, matrix.padded()), scale, grid};
  const PackedQueries out =
      packed_queries(format, format.words(matrix.dims), codes, start, factors);
  require(out.count == matrix.rows, "wrong packed shape");
  released(threads, [&](Team& team) {
    pack_queries(kernel, matrix, normalization, format, out, sized(terms, 3 * out.count), team);
  });
}

nb::tuple bind_shortlist(const Kernel& kernel, const Format& format, Array<const int32_t> order,
                         Array<uint32_t> codes, Array<float> bias, Array<float> tiles,
                         Array<const int32_t> visit, Array<uint32_t> query_codes,
                         Array<int32_t> start, Array<float> factors, int64_t k, int64_t capacity,
                         float caution, Array<const float> lower_bounds,
                         std::optional<Array<const bool>> allowed,
                         std::optional<FilterArrays> filter, int threads) {
  const PackedRows rows = packed_rows(order, codes, bias, tiles);
  const PackedQueries queries = packed_queries(format, rows.words, query_codes, start, factors);
  Request request{k, capacity, caution, sized(lower_bounds, queries.count),
                  allowed ? sized(*allowed, rows.count) : nullptr};
  if (filter) {
    const auto& [groups, named, inside] = *filter;
    request.filter = {sized(groups, int64_t(bias.size())), sized(named, queries.count), inside};
  }
  Shortlist out = released(threads, [&](Team& team) {
    return shortlist(kernel, format, rows, sized(visit, ceil_div(rows.count, kTileRows)), queries,
                     request, team);
  });
  return nb::make_tuple(to_numpy(out.starts), to_numpy(out.counts), to_numpy(out.rows),
                        to_numpy(out.upper_bounds), to_numpy(out.thresholds));
}

// The lists may come from a faulty GPU, so nothing in them is trusted as an address.
void check_listed(const Listed& listed, int64_t queries, int64_t length, int64_t rows) {
  for (int64_t i = 0; i < queries; ++i) {
    const int64_t start = listed.starts[i], count = listed.counts[i];
    if (start < 0 || count < 0 || start > length || count > length - start) {
      throw std::out_of_range("a shortlist lies outside its buffer");
    }
    for (int64_t at = start; at < start + count; ++at) {
      if (listed.rows[at] < 0 || listed.rows[at] >= rows) {
        throw std::out_of_range("a shortlist names a row that does not exist");
      }
    }
  }
}

nb::tuple bind_rerank(const Kernel& kernel, nb::handle rows, Array<const int64_t> ids, int measure,
                      nb::handle queries, Array<const int64_t> starts, Array<const int64_t> counts,
                      Array<const int32_t> listed_rows, Array<const float> upper_bounds,
                      Array<const double> gains, int64_t k, double limit, int threads) {
  const Borrowed borrowed_rows(rows), borrowed_queries(queries);
  const Matrix x = borrowed_rows.matrix(), q = borrowed_queries.matrix();
  require(x.dims == q.dims && k > 0, "wrong shape");
  const int64_t length = int64_t(listed_rows.size());
  const Stored stored{x, sized(ids, x.rows), Measure(measure)};
  const Listed listed{sized(starts, q.rows), sized(counts, q.rows), listed_rows.data(),
                      sized(upper_bounds, length), sized(gains, q.rows)};
  return to_tuple(released(threads, [&](Team& team) {
    check_listed(listed, q.rows, length, x.rows);
    return rerank(kernel, stored, q, listed, {k, limit}, team);
  }));
}

nb::tuple bind_compare_all(const Kernel& kernel, nb::handle rows, Array<const int64_t> ids,
                           int measure, nb::handle queries,
                           std::optional<Array<const int64_t>> chosen, int64_t k, double limit,
                           int threads) {
  const Borrowed borrowed_rows(rows), borrowed_queries(queries);
  const Matrix x = borrowed_rows.matrix(), q = borrowed_queries.matrix();
  require(x.dims == q.dims && k > 0, "wrong shape");
  const Stored stored{x, sized(ids, x.rows), Measure(measure)};
  return to_tuple(released(threads, [&](Team& team) {
    return compare_all(kernel, stored, q, chosen ? chosen->data() : nullptr,
                       chosen ? int64_t(chosen->size()) : x.rows, {k, limit}, team);
  }));
}

void bind_nearest_of_all(const Kernel& kernel, nb::handle rows, Array<const int64_t> ids,
                         int measure, nb::handle queries,
                         std::optional<Array<const int64_t>> chosen, int64_t k, Array<double> keys,
                         Array<int64_t> nearest, int threads) {
  const Borrowed borrowed_rows(rows), borrowed_queries(queries);
  const Matrix x = borrowed_rows.matrix(), q = borrowed_queries.matrix();
  require(x.dims == q.dims && k > 0, "wrong shape");
  const Stored stored{x, sized(ids, x.rows), Measure(measure)};
  const Table table{sized(keys, q.rows * k), sized(nearest, q.rows * k)};
  released(threads, [&](Team& team) {
    compare_all(kernel, stored, q, chosen ? chosen->data() : nullptr,
                chosen ? int64_t(chosen->size()) : x.rows, {k, INFINITY}, team, &table);
  });
}

nb::tuple bind_compare_ranges(const Kernel& kernel, nb::handle rows, Array<const int64_t> ids,
                              int measure, nb::handle queries, Array<const int64_t> starts,
                              Array<const int64_t> counts, Array<const int32_t> listed_rows,
                              int64_t k, double limit, std::optional<Array<double>> out_keys,
                              std::optional<Array<int64_t>> out_ids, int threads) {
  const Borrowed borrowed_rows(rows), borrowed_queries(queries);
  const Matrix x = borrowed_rows.matrix(), q = borrowed_queries.matrix();
  require(x.dims == q.dims && k > 0, "wrong shape");
  const Stored stored{x, sized(ids, x.rows), Measure(measure)};
  std::optional<Table> table;
  if (out_keys && out_ids) table = {sized(*out_keys, q.rows * k), sized(*out_ids, q.rows * k)};
  const Ranges ranges{sized(starts, q.rows), sized(counts, q.rows), listed_rows.data()};
  for (int64_t i = 0; i < q.rows; ++i) {
    const int64_t start = ranges.starts[i], count = ranges.counts[i];
    require(!count || (start >= 0 && count > 0 && count <= int64_t(listed_rows.size()) - start),
            "a range lies outside its list");
  }
  return to_tuple(released(threads, [&](Team& team) {
    return compare_ranges(kernel, stored, q, ranges, {k, limit}, table ? &*table : nullptr, team);
  }));
}

void bind_sparse_rows(SparseRows* self, const Kernel& kernel, nb::handle rows, int measure,
                      int threads) {
  const Borrowed borrowed(rows);
  const Matrix x = borrowed.matrix();
  require(x.dims <= 1 << 30, "too many columns");
  released(threads, [&](Team& team) { new (self) SparseRows(kernel, x, Measure(measure), team); });
}

nb::tuple bind_compare_sparse(const SparseRows& rows, Array<const int64_t> ids, nb::handle queries,
                              std::optional<Array<const bool>> allowed, int64_t k, double limit,
                              int threads) {
  const Borrowed borrowed(queries);
  const Matrix q = borrowed.matrix();
  require(q.dims == rows.dims() && k > 0, "wrong shape");
  return to_tuple(released(threads, [&](Team& team) {
    return rows.compare(sized(ids, rows.count()), q,
                        allowed ? sized(*allowed, rows.count()) : nullptr, {k, limit}, team);
  }));
}

bool bind_pair_keys(const Kernel& kernel, nb::handle rows, int measure, nb::handle queries,
                    Array<const int64_t> offsets, Array<int64_t> listed_rows, Array<double> keys,
                    bool sort, int threads) {
  const Borrowed borrowed_rows(rows), borrowed_queries(queries);
  const Matrix x = borrowed_rows.matrix(), q = borrowed_queries.matrix();
  require(x.dims == q.dims, "wrong shape");
  const int64_t count = int64_t(listed_rows.size());
  const Pairs pairs{sized(offsets, q.rows + 1), listed_rows.data(), sized(keys, count)};
  require(pairs.offsets[0] == 0 && pairs.offsets[q.rows] == count &&
              std::is_sorted(pairs.offsets, pairs.offsets + q.rows + 1),
          "the offsets must rise from 0 to the number of pairs");
  require(std::all_of(pairs.rows, pairs.rows + count,
                      [&](int64_t row) { return uint64_t(row) < uint64_t(x.rows); }),
          "a pair names a row that does not exist");
  return released(threads, [&](Team& team) {
    return pair_keys(kernel, x, Measure(measure), q, pairs, sort, team);
  });
}

class Shortcut {
 public:
  Shortcut(const Kernel& kernel, nb::handle rows, Array<const int64_t> ids, int measure,
           int64_t most_queries, double smallest, double largest)
      : rows_(rows),
        ids_(ids),
        stored_{rows_.matrix(), sized(ids, rows_.matrix().rows), Measure(measure)},
        calls_{kernel, stored_.rows.rows, stored_.rows.dims, most_queries, smallest, largest} {}

  // (keys, ids), or None.
  nb::object search(nb::handle queries, nb::int_ wanted) const {
    return calls_.serve(
        queries, wanted, [this](const Matrix& q, int64_t k, Team& team) -> nb::object {
          Ranked ranked =
              compare_all(calls_.kernel, stored_, q, nullptr, calls_.rows, {k, INFINITY}, team);
          const size_t m = size_t(q.rows);
          if (ranked.ids.size() != m * size_t(k)) return nb::none();
          return nb::make_tuple(to_numpy(ranked.keys, {m, size_t(k)}),
                                to_numpy(ranked.ids, {m, size_t(k)}));
        });
  }

 private:
  const Borrowed rows_;
  const Array<const int64_t> ids_;
  const Stored stored_;
  const SmallCalls calls_;
};

}  // namespace
}  // namespace surefoot

NB_MODULE(_native, module) {
  using namespace surefoot;
  nb::set_leak_warnings(false);  // a daemon thread may hold a kernel at exit
  module.attr("TILE_ROWS") = kTileRows;
  nb::class_<Format>(module, "Format")
      .def(
          "__init__",
          [](Format* self, int measure, int bits, double rounding, const Kernel* kernel) {
            require(bits == 8 || bits == 32 || (bits == 16 && (!kernel || kernel->listing.int16)),
                    "no scan reads such codes");
            new (self)
                Format{Measure(measure), bits, kernel ? kernel->layout : Int8Layout{}, rounding};
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def("words", &Format::words)
      .def("starts", &Format::starts);
  nb::class_<Kernel>(module, "Kernel")
      .def_ro("name", &Kernel::name)
      .def_prop_ro("narrow_sums", [](const Kernel& kernel) { return kernel.layout.narrow_sums; })
      .def_prop_ro("has_int16",
                   [](const Kernel& kernel) { return kernel.listing.int16 != nullptr; })
      .def("compute_norms", bind_compute_norms)
      .def("pack_rows", bind_pack_rows)
      .def("pack_queries", bind_pack_queries)
      .def("shortlist", bind_shortlist)
      .def("rerank", bind_rerank)
      .def("compare_all", bind_compare_all)
      .def("nearest_of_all", bind_nearest_of_all)
      .def("compare_ranges", bind_compare_ranges)
      .def("pair_keys", bind_pair_keys);
  nb::class_<SparseRows>(module, "SparseRows")
      .def("__init__", bind_sparse_rows)
      .def("compare", bind_compare_sparse);
  nb::class_<Shortcut>(module, "Shortcut")
      .def(
          nb::init<const Kernel&, nb::handle, Array<const int64_t>, int, int64_t, double, double>())
      .def("search", &Shortcut::search);
  bind_bits(module.def_submodule("bits"));
  add_dense_bindings(module);
  bind_tree(module);
  bind_pruned_scan(module);
  module.def("all_finite", bind_all_finite);
  module.def("copy", bind_copy);
  module.def("kernels", supported_kernels, nb::rv_policy::reference);
}
