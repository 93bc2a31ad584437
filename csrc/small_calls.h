// A whole search in one call, for sizes at which Python's own steps would be most of the time.
#pragma once

#include <algorithm>
#include <cmath>

#include "bindings.h"

namespace surefoot {

struct SmallCalls {
  const Kernel& kernel;
  int64_t rows, dims, most_queries;
  // A query's largest magnitude must be 0, or between these.
  double smallest, largest;

  // search(queries, k, team), or None for anything unusual, which the general path then serves or
  // refuses.
  template <class Search>
  nb::object serve(nb::handle queries, nb::int_ wanted, Search search) const {
    int64_t k;
    if (!nb::try_cast(wanted, k) || k < 1 || k > rows) return nb::none();
    try {
      const Borrowed borrowed(queries);
      const Matrix q = borrowed.matrix();
      if (q.dims != dims || !q.rows || q.rows > most_queries || !in_range(q)) return nb::none();
      Team team(1, nullptr);
      return search(q, k, team);
    } catch (const nb::python_error&) {
    } catch (const std::invalid_argument&) {
    }
    return nb::none();
  }

  bool in_range(const Matrix& queries) const {
    std::vector<double> values(queries.padded());
    for (int64_t i = 0; i < queries.rows; ++i) {
      kernel.load(queries, i, false, values.data());
      double peak = 0;
      for (double value : values) {
        if (!(std::fabs(value) <= largest)) return false;
        peak = std::max(peak, std::fabs(value));
      }
      if (peak > 0 && peak < smallest) return false;
    }
    return true;
  }
};

}  // namespace surefoot
