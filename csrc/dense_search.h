// A whole top-k search by the dense scan: pack, scan, select and re-rank, a block at a time.
#pragma once

#include "pack.h"
#include "rerank.h"

namespace surefoot {

struct DenseRequest {
  int64_t k;
  int64_t capacity;     // a query that needs the formula on more rows than this is left unsettled
  const bool* allowed;  // one per stored row, or null
  int64_t workspace;    // bytes for upper bounds, on all threads together
};

// `keys` and `ids` are [queries][k], sorted and padded. They mean nothing where not `settled`.
struct DenseAnswer {
  double* keys;
  int64_t* ids;
  bool* settled;
};

// Throws std::out_of_range if a row scores above its upper bound, which only a fault can cause.
void dense_search(const Kernel&, const Format&, const Normalization&, const Stored&,
                  const PackedRows&, const Matrix& queries, const DenseRequest&, const DenseAnswer&,
                  Team&);

}  // namespace surefoot
