// k-means' sums, with no rounding until the end, so that the order of the rows cannot matter.
// surefoot._protocols.assignment defines the terms, the digits and the means.
#pragma once

#include <vector>

#include "kernel.h"
#include "team.h"

namespace surefoot {

constexpr int kDigitBits = 30, kDigitBoundary = 15;

// The double nearest to the sum over p of digits[p * stride] * 2^(lowest + p * kDigitBits).
// There are at most kMostPlanes planes, and the sum is a multiple of 2^-1074.
constexpr int kMostPlanes = 80;
double round_digits(const int64_t* digits, int64_t stride, int planes, int lowest);

// One cluster's digits. It has only the planes that its own rows have needed.
struct ClusterSum {
  int lowest = 0;
  std::vector<int64_t> digits;  // [planes][columns]
  bool changed = true;

  // The plane whose unit is 2^exponent, which is added if it is missing.
  int64_t* plane(int exponent, int64_t columns);
};

class ClusterSums {
 public:
  ClusterSums(const Kernel& kernel, int64_t clusters, int64_t dims)
      : kernel_(kernel), columns_(dims + 1), sums_(clusters) {}

  int64_t clusters() const { return int64_t(sums_.size()); }
  int64_t columns() const { return columns_; }

  // Takes each row's terms from cluster from[row], unless that is -1, and adds them to to[row].
  // With `unit`, rows get length 1. `weights` may be null.
  void move(const Matrix& rows, bool unit, const double* weights, const int32_t* from,
            const int32_t* to, Team&);

  // Rewrites the totals, [clusters][columns], of the clusters that changed since the last call.
  void round(double* totals, Team&);

  // [planes][clusters][columns], and the exponent of the first plane's unit.
  std::vector<int64_t> planes(int& lowest) const;

 private:
  const Kernel& kernel_;
  const int64_t columns_;
  std::vector<ClusterSum> sums_;
};

// A mean is clipped to `largest`, and one with no value as large as `smallest` becomes zero.
struct MeanRule {
  bool unit;
  double smallest, largest;
};

// Writes the centres that follow `centres`, [clusters][dims]. Returns whether any has moved.
bool means(const Kernel&, const double* totals, const double* centres, int64_t clusters,
           int64_t dims, MeanRule, double* out, Team&);

}  // namespace surefoot
