// Python bindings. The callers allocate the packed arrays.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cmath>
#include <cstring>
#include <stdexcept>
#include <type_traits>

#include "copy.h"
#include "dispatch.h"
#include "rerank.h"
#include "shortlist.h"
#include "split.h"

namespace nb = nanobind;

namespace surefoot {
namespace {

template <class T>
using Array = nb::ndarray<T, nb::c_contig, nb::device::cpu>;

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

template <class T>
T* sized(const Array<T>& array, int64_t size) {
  require(int64_t(array.size()) == size, "an array has the wrong size");
  return array.data();
}

// The buffer protocol, unlike DLPack, gives strides in bytes, so any NumPy view can be read.
class Borrowed {
 public:
  explicit Borrowed(nb::handle array) {
    if (PyObject_GetBuffer(array.ptr(), &view_, PyBUF_RECORDS_RO)) throw nb::python_error();
  }
  Borrowed(const Borrowed&) = delete;
  ~Borrowed() { PyBuffer_Release(&view_); }

  Matrix matrix() const {
    require(view_.ndim == 2 && view_.shape[1] > 0, "rows must have two axes and a column");
    return {static_cast<const char*>(view_.buf),
            view_.shape[0],
            view_.shape[1],
            view_.strides[0],
            view_.strides[1],
            element()};
  }

  int64_t width() const { return view_.itemsize; }

 private:
  Element element() const {
    // One letter, perhaps after a mark for the byte order of every supported processor.
    const char* format = view_.format + (std::strchr("=@^<", view_.format[0]) != nullptr);
    require(std::strlen(format) == 1, "rows must be real numbers in the machine's byte order");
    const char code = format[0];
    const int width = (view_.itemsize > 1) + (view_.itemsize > 2) + (view_.itemsize > 4);
    if (code == '?') return Element::kBool;
    if (std::strchr("efd", code)) return Element(int(Element::kF16) + width - 1);
    if (std::strchr("bhilq", code)) return Element(int(Element::kI8) + width);
    require(std::strchr("BHILQ", code), "rows must be real numbers");
    return Element(int(Element::kU8) + width);
  }

  Py_buffer view_;
};

class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  ~WithoutGil() noexcept(false) { take(); }

  bool signal_raised() {
    take();
    const bool raised = PyErr_CheckSignals() != 0;
    state_ = PyEval_SaveThread();
    return raised;
  }

 private:
  // Python ends a daemon thread that asks for the GIL at exit by unwinding its stack, which would
  // abort the process in C++ frames. Such a thread sleeps here instead until the process ends.
  void take() {
    struct SleepIfUnwound {
      bool unwound = true;
      ~SleepIfUnwound() {
        while (unwound) std::this_thread::sleep_for(std::chrono::hours(1));
      }
    } guard;
    PyEval_RestoreThread(state_);
    guard.unwound = false;
  }

  PyThreadState* state_;
};

// Runs `work(team)` without the GIL. A signal handler's exception, as on Ctrl-C, stops it.
template <class Work>
auto released(int threads, Work work) {
  try {
    WithoutGil gil;
    Team team(threads, [&gil] { return gil.signal_raised(); });
    return work(team);
  } catch (const Interrupted&) {
    throw nb::python_error();
  }
}

void bind_copy(nb::handle source, Array<uint8_t> out, int threads) {
  const Borrowed borrowed(source);
  const Matrix from = borrowed.matrix();
  char* target = reinterpret_cast<char*>(sized(out, from.rows * from.dims * borrowed.width()));
  released(threads, [&](Team& team) { copy(from, borrowed.width(), target, team); });
}

template <class T>
nb::object to_numpy(std::vector<T>& values, std::initializer_list<size_t> shape) {
  auto* owned = new std::vector<T>(std::move(values));
  nb::capsule owner(owned, [](void* p) noexcept { delete static_cast<std::vector<T>*>(p); });
  owned->reserve(1);  // NumPy wants an address even for no elements
  nb::object array = nb::ndarray<nb::numpy, T>(owned->data(), shape, owner).cast();
  // It arrives as numpy.longlong, whose scalars are no instances of numpy.int64 on Linux.
  return std::is_same_v<T, int64_t> ? array.attr("view")("int64") : array;
}

template <class T>
nb::object to_numpy(std::vector<T>& values) {
  return to_numpy(values, {values.size()});
}

nb::tuple to_tuple(Ranked ranked) {
  return nb::make_tuple(to_numpy(ranked.counts), to_numpy(ranked.keys), to_numpy(ranked.ids),
                        to_numpy(ranked.lowest));
}

PackedRows packed_rows(Array<const int32_t> order, Array<uint32_t> codes, Array<float> bias,
                       Array<float> tiles) {
  const int64_t count = int64_t(order.size()), tile_count = ceil_div(count, kTileRows);
  require(codes.ndim() == 3, "codes must be [tile][word][row]");
  const int64_t words = int64_t(codes.shape(1));
  return {count,
          words,
          order.data(),
          sized(codes, tile_count * words * kTileRows),
          sized(bias, tile_count * kTileRows),
          reinterpret_cast<Tile*>(sized(tiles, tile_count * sizeof(Tile) / sizeof(float)))};
}

PackedQueries packed_queries(int64_t words, Array<uint32_t> codes, Array<int32_t> start,
                             Array<float> factors) {
  const int64_t m = int64_t(start.size());
  float* step = sized(factors, 3 * m);
  return {m, sized(codes, m * words), start.data(), step, step + m, step + 2 * m};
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
  require(out.count <= matrix.rows && out.words == format.words(matrix.dims), "wrong packed shape");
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
  const PackedQueries out = packed_queries(format.words(matrix.dims), codes, start, factors);
  require(out.count == matrix.rows, "wrong packed shape");
  released(threads, [&](Team& team) {
    pack_queries(kernel, matrix, normalization, format, out, sized(terms, 3 * out.count), team);
  });
}

using FilterArrays = std::tuple<Array<const int32_t>, Array<const int32_t>, bool>;

nb::tuple bind_shortlist(const Kernel& kernel, const Format& format, Array<const int32_t> order,
                         Array<uint32_t> codes, Array<float> bias, Array<float> tiles,
                         Array<const int32_t> visit, Array<uint32_t> query_codes,
                         Array<int32_t> start, Array<float> factors, int64_t k, int64_t capacity,
                         float caution, Array<const float> lower_bounds,
                         std::optional<Array<const bool>> allowed,
                         std::optional<FilterArrays> filter, int threads) {
  const PackedRows rows = packed_rows(order, codes, bias, tiles);
  const PackedQueries queries = packed_queries(rows.words, query_codes, start, factors);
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

nb::tuple bind_compare_ranges(const Kernel& kernel, nb::handle rows, Array<const int64_t> ids,
                              int measure, nb::handle queries, Array<const int64_t> starts,
                              Array<const int64_t> counts, Array<const int32_t> listed_rows,
                              int64_t k, double limit, int threads) {
  const Borrowed borrowed_rows(rows), borrowed_queries(queries);
  const Matrix x = borrowed_rows.matrix(), q = borrowed_queries.matrix();
  require(x.dims == q.dims && k > 0, "wrong shape");
  const Stored stored{x, sized(ids, x.rows), Measure(measure)};
  const Ranges ranges{sized(starts, q.rows), sized(counts, q.rows), listed_rows.data()};
  for (int64_t i = 0; i < q.rows; ++i) {
    const int64_t start = ranges.starts[i], count = ranges.counts[i];
    require(!count || (start >= 0 && count > 0 && count <= int64_t(listed_rows.size()) - start),
            "a range lies outside its list");
  }
  return to_tuple(released(threads, [&](Team& team) {
    return compare_ranges(kernel, stored, q, ranges, {k, limit}, team);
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

// A whole search in one call, for sizes at which Python's own steps would be most of the time.
class Shortcut {
 public:
  // A query's largest magnitude must be 0, or between `smallest` and `largest`.
  Shortcut(const Kernel& kernel, nb::handle rows, Array<const int64_t> ids, int measure,
           int64_t most_queries, double smallest, double largest)
      : kernel_(kernel),
        rows_(rows),
        ids_(ids),
        stored_{rows_.matrix(), sized(ids, rows_.matrix().rows), Measure(measure)},
        most_queries_(most_queries),
        smallest_(smallest),
        largest_(largest) {}

  // (keys, ids), or None for anything unusual, which the general path then serves or refuses.
  nb::object search(nb::handle queries, nb::int_ wanted) const {
    int64_t k;
    if (!nb::try_cast(wanted, k) || k < 1 || k > stored_.rows.rows) return nb::none();
    try {
      const Borrowed borrowed(queries);
      const Matrix q = borrowed.matrix();
      if (q.dims != stored_.rows.dims || !q.rows || q.rows > most_queries_ || !in_range(q)) {
        return nb::none();
      }
      Team team(1, nullptr);
      Ranked ranked =
          compare_all(kernel_, stored_, q, nullptr, stored_.rows.rows, {k, INFINITY}, team);
      const size_t m = size_t(q.rows);
      if (ranked.ids.size() != m * size_t(k)) return nb::none();
      return nb::make_tuple(to_numpy(ranked.keys, {m, size_t(k)}),
                            to_numpy(ranked.ids, {m, size_t(k)}));
    } catch (const nb::python_error&) {
    } catch (const std::invalid_argument&) {
    }
    return nb::none();
  }

 private:
  bool in_range(const Matrix& queries) const {
    std::vector<double> values(queries.padded());
    for (int64_t i = 0; i < queries.rows; ++i) {
      kernel_.load(queries, i, false, values.data());
      double peak = 0;
      for (double value : values) {
        if (!(std::fabs(value) <= largest_)) return false;
        peak = std::max(peak, std::fabs(value));
      }
      if (peak > 0 && peak < smallest_) return false;
    }
    return true;
  }

  const Kernel& kernel_;
  const Borrowed rows_;
  const Array<const int64_t> ids_;
  const Stored stored_;
  const int64_t most_queries_;
  const double smallest_, largest_;
};

}  // namespace
}  // namespace surefoot

NB_MODULE(_native, module) {
  using namespace surefoot;
  nb::set_leak_warnings(false);  // a daemon thread may hold a kernel at exit
  module.attr("TILE_ROWS") = kTileRows;
  nb::class_<Format>(module, "Format")
      .def("__init__",
           [](Format* self, int measure, bool int8, bool narrow_sums, int row_offset, int deepest,
              double rounding) {
             new (self) Format{Measure(measure), int8, narrow_sums, row_offset, deepest, rounding};
           })
      .def("words", &Format::words);
  nb::class_<Kernel>(module, "Kernel")
      .def_ro("name", &Kernel::name)
      .def_ro("narrow_sums", &Kernel::narrow_sums)
      .def_ro("row_offset", &Kernel::row_offset)
      .def_ro("deepest", &Kernel::deepest)
      .def("compute_norms", bind_compute_norms)
      .def("pack_rows", bind_pack_rows)
      .def("pack_queries", bind_pack_queries)
      .def("shortlist", bind_shortlist)
      .def("rerank", bind_rerank)
      .def("compare_all", bind_compare_all)
      .def("compare_ranges", bind_compare_ranges)
      .def("pair_keys", bind_pair_keys);
  nb::class_<Shortcut>(module, "Shortcut")
      .def(
          nb::init<const Kernel&, nb::handle, Array<const int64_t>, int, int64_t, double, double>())
      .def("search", &Shortcut::search);
  module.def("copy", bind_copy);
  module.def("kernels", supported_kernels, nb::rv_policy::reference);
}
