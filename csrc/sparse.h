// The exact formula over all rows, for rows and queries that are mostly zeros.
//
// A term whose two values are zero changes no partial sum, so leaving it out gives the same bits.
// Such data is where most rows tie at the k-th key, to within rounding, and no scan can help.
#pragma once

#include "rerank.h"

namespace surefoot {

// The values that are not zero, as the formula reads them: by row, partial sum and column.
class SparseRows {
 public:
  SparseRows(const Kernel&, const Matrix& rows, Measure, Team&);

  int64_t count() const { return count_; }
  int64_t dims() const { return dims_; }

  // As compare_all. `ids` has an entry for each row, and so has `allowed` unless it is null.
  Ranked compare(const int64_t* ids, const Matrix& queries, const bool* allowed, Wanted,
                 Team&) const;

 private:
  // Some consecutive rows. Columns are numbered by partial sum first, so that each row's ascend.
  struct Piece {
    std::vector<int64_t> starts;
    std::vector<int32_t> columns;  // each row's end with a sentinel
    std::vector<double> values;
  };

  const Kernel& kernel_;
  const Measure measure_;
  const int64_t count_, dims_;
  std::vector<Piece> pieces_;
};

}  // namespace surefoot
