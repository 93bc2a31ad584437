// What the files of Python bindings share: arrays in and out, and work without the GIL.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cstring>
#include <stdexcept>
#include <type_traits>

#include "pack.h"

namespace nb = nanobind;

namespace surefoot {

template <class T>
using Array = nb::ndarray<T, nb::c_contig, nb::device::cpu>;

using FilterArrays = std::tuple<Array<const int32_t>, Array<const int32_t>, bool>;

inline void require(bool condition, const char* message) {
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

inline PackedRows packed_rows(Array<const int32_t> order, Array<uint32_t> codes, Array<float> bias,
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

inline PackedQueries packed_queries(const Format& format, int64_t words, Array<uint32_t> codes,
                                    Array<int32_t> start, Array<float> factors) {
  const int64_t m = int64_t(factors.size()) / 3, starts = format.starts(words);
  float* step = sized(factors, 3 * m);
  return {m,        starts,      sized(codes, m * words), sized(start, m * starts), step,
          step + m, step + 2 * m};
}

void add_dense_bindings(nb::module_&);

}  // namespace surefoot
