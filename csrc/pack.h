// Rounds rows and queries to scan codes, and measures what the rounding lost.
// surefoot._protocols.bounds states the format and the bound.
#pragma once

#include <vector>

#include "kernel.h"
#include "split.h"
#include "team.h"

namespace surefoot {

// A normalized vector is (x - centre) * scale. `centre` is padded like a row.
struct Normalization {
  const double* centre;
  double scale;
  double grid;  // the spacing of integer data once normalized, or 0
};

struct Format {
  Measure measure;
  int bits;  // of a code: int8, int16 or float32
  Int8Layout layout;
  double rounding;  // g, the scan's relative error

  int64_t words(int64_t dims) const {
    const int64_t whole = ceil_div(dims, 32 / bits), pieces = ceil_div(whole, layout.deepest);
    if (bits != 8) return whole;
    return layout.paired ? whole + whole % 2 : pieces * ceil_div(whole, pieces);
  }
  bool narrow() const { return bits == 8 && layout.narrow_sums; }
  // How many values a query's sums start from.
  int64_t starts(int64_t words) const { return narrow() ? ceil_div(words, kNarrowWords) : 1; }
  bool product() const { return measure != Measure::kManhattan && measure != Measure::kChebyshev; }
  ScanTile scan(const Scans& scans) const {
    if (product()) return bits == 8 ? scans.int8 : bits == 16 ? scans.int16 : scans.product;
    return measure == Measure::kManhattan ? scans.manhattan : scans.chebyshev;
  }
};

struct PackedRows {
  int64_t count, words;
  const int32_t* order;  // [count] the stored row at each packed position
  uint32_t* codes;       // [tiles][words][kTileRows]
  float* bias;           // [tiles][kTileRows]
  Tile* tiles;
};

struct PackedQueries {
  int64_t count, starts;
  uint32_t* codes;  // [count][words]
  int32_t* start;   // [count][starts]
  float *step, *length, *residual;
};

// Each row's squared distance from `centre`.
void compute_norms(const Kernel&, const Matrix& rows, Measure, const double* centre, double* out,
                   Team&);

void pack_rows(const Kernel&, const Matrix& rows, const Normalization&, const Format&,
               const PackedRows&, Team&);

// The rows' biases, with -infinity for each that is not allowed.
std::vector<float> masked_bias(const PackedRows&, const bool* allowed);

// `terms` is [3][count]: offset, gain and size.
void pack_queries(const Kernel&, const Matrix& queries, const Normalization&, const Format&,
                  const PackedQueries&, double* terms, Team&);

}  // namespace surefoot
