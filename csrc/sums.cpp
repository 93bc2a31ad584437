#include "sums.h"

#include <algorithm>
#include <climits>
#include <cmath>
#include <cstring>
#include <mutex>

#include "prefetch.h"
#include "split.h"

namespace surefoot {
namespace {

constexpr int64_t kDigitMask = (int64_t{1} << kDigitBits) - 1;
constexpr int kLeastExponent = -1074;
// Fewer values than this are summed before another thread would wake.
constexpr int64_t kValuesPerTask = 1 << 16;
constexpr int64_t kEntriesPerTask = 1 << 14;
// With fewer clusters each, threads share out the rows instead, and have sums of their own.
constexpr int64_t kClustersPerTask = 4;

int digit_exponent(int bit) {
  constexpr int kFarBelow = kDigitBoundary - 40 * kDigitBits;
  return bit - (bit - kFarBelow) % kDigitBits;
}

// For a normal result. Quicker than std::ldexp.
double power_of_two(int exponent) {
  const uint64_t bits = uint64_t(exponent + 1023) << 52;
  double value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

// Brings all but the last digit into [0, 2^kDigitBits).
void carry(int64_t* digits, int count) {
  for (int p = 0; p + 1 < count; ++p) {
    digits[p + 1] += digits[p] >> kDigitBits;
    digits[p] &= kDigitMask;
  }
}

// One thread's means to add rows to sums.
class Adder {
 public:
  Adder(const Kernel& kernel, const Matrix& rows, bool unit, const double* weights)
      : kernel_(kernel),
        rows_(rows),
        unit_(unit),
        weights_(weights),
        columns_(rows.dims + 1),
        padded_(ceil_div(columns_, kPartials) * kPartials),
        terms_(padded_),
        rest_(padded_),
        zeros_(padded_) {}

  // Either sum may be null.
  void move(int64_t row, ClusterSum* from, ClusterSum* to) {
    kernel_.load(rows_, row, unit_, terms_.data());
    terms_[rows_.dims] = 1;
    if (weights_) {
      const double weight = weights_[row];
      for (double& term : terms_) term *= weight;
    }
    double peak;
    kernel_.keys(Measure::kChebyshev, terms_.data(), zeros_.data(), 1, padded_, &peak);
    if (!(peak > 0 && peak < 0x1p960)) return;  // checked rows and weights stay far below that
    const int top = digit_exponent(std::ilogb(peak));
    if (from) {
      for (int64_t j = 0; j < padded_; ++j) rest_[j] = -terms_[j];
      add(rest_.data(), top, *from);
    }
    if (to) add(terms_.data(), top, *to);
  }

 private:
  // Leaves zeros in `terms`.
  void add(double* terms, int exponent, ClusterSum& sum) const {
    sum.changed = true;
    for (bool more = true; more; exponent -= kDigitBits) {
      const int unit = std::max(exponent, kLeastExponent);
      for (int64_t j = 0; unit > exponent && j < columns_; ++j) {
        terms[j] = std::ldexp(terms[j], unit - exponent);
      }
      const double shift = 1.5 * power_of_two(unit + 52);
      more = kernel_.add_digits(terms, columns_, shift, sum.plane(exponent, columns_));
    }
  }

  const Kernel& kernel_;
  const Matrix& rows_;
  const bool unit_;
  const double* const weights_;
  const int64_t columns_, padded_;
  std::vector<double> terms_, rest_;
  const std::vector<double> zeros_;
};

void merge(ClusterSum& into, const ClusterSum& from, int64_t columns) {
  int exponent = from.lowest;
  for (size_t at = 0; at < from.digits.size(); at += columns, exponent += kDigitBits) {
    int64_t* plane = into.plane(exponent, columns);
    for (int64_t j = 0; j < columns; ++j) plane[j] += from.digits[at + j];
    into.changed = true;
  }
}

}  // namespace

double round_digits(const int64_t* given, int64_t stride, int planes, int lowest) {
  // Two doubles that are exact need only one addition.
  constexpr int64_t kExact = int64_t{1} << 53;
  const auto exact = [](int64_t digit) { return -kExact < digit && digit < kExact; };
  if (planes == 2 && std::abs(lowest) < 900 && exact(given[0]) && exact(given[stride])) {
    return (double(given[stride]) * (kDigitMask + 1) + double(given[0])) * power_of_two(lowest);
  }
  int64_t digits[kMostPlanes + 2];
  int p = planes + 1;  // two more digits take the carries
  for (int i = 0; i <= p; ++i) digits[i] = i < planes ? given[i * stride] : 0;
  carry(digits, p + 1);
  const bool negative = digits[p] < 0;
  if (negative) {
    for (int i = 0; i <= p; ++i) digits[i] = -digits[i];
    carry(digits, p + 1);
  }
  // The leading 56 bits or more, with all lower ones in the last, round as the whole sum does.
  int64_t leading = digits[p];
  while (p > 0 && leading < int64_t{1} << 33) leading = leading << kDigitBits | digits[--p];
  int exponent = lowest + p * kDigitBits;
  if (p > 0) {
    const int more = std::max(0, 56 - std::ilogb(double(leading)));
    const int64_t next = digits[--p];
    leading = leading << more | next >> (kDigitBits - more);
    exponent -= more;
    leading |= (next & (kDigitMask >> more)) ||
               std::any_of(digits, digits + p, [](int64_t d) { return d != 0; });
  }
  return std::ldexp(double(negative ? -leading : leading), exponent);
}

int64_t* ClusterSum::plane(int exponent, int64_t columns) {
  if (digits.empty()) lowest = exponent;
  if (exponent < lowest) {
    digits.insert(digits.begin(), (lowest - exponent) / kDigitBits * columns, 0);
    lowest = exponent;
  }
  const size_t at = (exponent - lowest) / kDigitBits * columns;
  if (at >= digits.size()) digits.resize(at + columns);
  return digits.data() + at;
}

void ClusterSums::move(const Matrix& rows, bool unit, const double* weights, const int32_t* from,
                       const int32_t* to, Team& team) {
  constexpr int64_t kRowsAtOnce = 4096, kAhead = 4;
  const int64_t n = rows.rows, k = clusters();
  const int64_t tasks = std::clamp<int64_t>(n * columns_ / kValuesPerTask, 1, team.threads());
  const int64_t blocks = k >= kClustersPerTask * tasks ? tasks : 1;
  const int64_t slices = tasks / blocks;
  std::mutex merging;
  team.run(blocks * slices, [&](int64_t task) {
    const int64_t first = part_start(k, blocks, task % blocks);
    const uint32_t count = uint32_t(part_start(k, blocks, task % blocks + 1) - first);
    std::vector<ClusterSum> own(slices > 1 ? count : 0);
    ClusterSum* const sums = slices > 1 ? own.data() : sums_.data() + first;
    const auto mine = [first, count](int32_t cluster) { return uint32_t(cluster - first) < count; };
    const auto sum_of = [&](int32_t cluster) {
      return mine(cluster) ? sums + (cluster - first) : nullptr;
    };
    Adder adder(kernel_, rows, unit, weights);
    std::vector<int64_t> moved(kRowsAtOnce);
    const int64_t end = part_start(n, slices, task / blocks + 1);
    for (int64_t at = part_start(n, slices, task / blocks); at < end; at += kRowsAtOnce) {
      if (team.stopped()) return;
      int64_t listed = 0;
      for (int64_t row = at, stop = std::min(end, at + kRowsAtOnce); row < stop; ++row) {
        moved[listed] = row;
        listed += (from[row] != to[row]) & (int(mine(from[row])) | mine(to[row]));
      }
      for (int64_t i = 0; i < listed; ++i) {
        if (i + kAhead < listed) prefetch_row(rows, moved[i + kAhead]);
        adder.move(moved[i], sum_of(from[moved[i]]), sum_of(to[moved[i]]));
      }
    }
    const std::lock_guard<std::mutex> lock(merging);
    for (size_t i = 0; i < own.size(); ++i) merge(sums_[first + i], own[i], columns_);
  });
}

void ClusterSums::round(double* totals, Team& team) {
  const int64_t piece = ceil_div(kEntriesPerTask, columns_);
  team.run(ceil_div(clusters(), piece), [&](int64_t task) {
    for (int64_t i = task * piece; i < std::min(clusters(), (task + 1) * piece); ++i) {
      ClusterSum& sum = sums_[i];
      const int planes = int(sum.digits.size() / columns_);
      for (int64_t j = 0; sum.changed && j < columns_; ++j) {
        totals[i * columns_ + j] =
            planes ? round_digits(&sum.digits[j], columns_, planes, sum.lowest) : 0;
      }
      sum.changed = false;
    }
  });
}

std::vector<int64_t> ClusterSums::planes(int& lowest) const {
  int end = INT_MIN;
  lowest = INT_MAX;
  for (const ClusterSum& sum : sums_) {
    if (sum.digits.empty()) continue;
    lowest = std::min(lowest, sum.lowest);
    end = std::max(end, sum.lowest + int(sum.digits.size() / columns_) * kDigitBits);
  }
  if (end < lowest) lowest = kDigitBoundary, end = lowest + kDigitBits;
  std::vector<int64_t> out((end - lowest) / kDigitBits * clusters() * columns_);
  for (int64_t i = 0; i < clusters(); ++i) {
    const ClusterSum& sum = sums_[i];
    int64_t plane = (sum.lowest - lowest) / kDigitBits;
    for (size_t at = 0; at < sum.digits.size(); at += columns_, ++plane) {
      std::copy_n(&sum.digits[at], columns_, &out[(plane * clusters() + i) * columns_]);
    }
  }
  return out;
}

bool means(const Kernel& kernel, const double* totals, const double* centres, int64_t clusters,
           int64_t dims, MeanRule rule, double* out, Team& team) {
  const int64_t piece = ceil_div(kEntriesPerTask, dims);
  std::atomic<bool> moved{false};
  team.run(ceil_div(clusters, piece), [&](int64_t task) {
    std::vector<double> mean(dims), unit(ceil_div(dims, kPartials) * kPartials);
    const Matrix as_row{
        reinterpret_cast<const char*>(mean.data()), 1, dims, 0, sizeof(double), Element::kF64};
    for (int64_t i = task * piece; i < std::min(clusters, (task + 1) * piece); ++i) {
      const double *total = totals + i * (dims + 1), *before = centres + i * dims, *next = before;
      if (const double weight = total[dims]; weight > 0) {
        for (int64_t j = 0; j < dims; ++j)
          mean[j] = std::clamp(total[j] / weight, -rule.largest, rule.largest);
        const auto tiny = [&](double value) { return std::fabs(value) < rule.smallest; };
        if (std::all_of(mean.begin(), mean.end(), tiny)) std::fill(mean.begin(), mean.end(), 0.0);
        if (!rule.unit) next = mean.data();
        if (rule.unit && kernel.load(as_row, 0, true, unit.data())) next = unit.data();
      }
      if (!moved && !std::equal(next, next + dims, before)) moved = true;
      std::copy_n(next, dims, out + i * dims);
    }
  });
  return moved;
}

}  // namespace surefoot
