// The dense scan: a block of queries against rows so few that every upper bound can be stored.
//
// Selection then needs no running threshold and no lists. surefoot._protocols.bounds states the
// bounds that are used here.
#pragma once

#include <cmath>
#include <limits>
#include <vector>

#include "formula.h"
#include "pack.h"

namespace surefoot {

// Two tile registers of AMX hold as many.
constexpr int kDenseQueries = 32;

// Relates one query's keys to its scores.
class ScoreScale {
 public:
  // `terms` is [3][count], as pack_queries writes it.
  ScoreScale(const double* terms, int64_t count, int64_t query, int64_t dims)
      : offset_(terms[query]),
        gain_(terms[count + query]),
        share_(double(dims + 8) * 0x1p-51),
        fixed_(share_ * terms[2 * count + query] + gain_ * (double(dims + 8) * 0x1p-1022)) {}

  bool too_far() const { return offset_ != offset_; }

  // A row whose upper bound is below this has a key strictly above `key`.
  float threshold_at_key(double key) const {
    return rounded_down(offset_ - gain_ * key - tolerance(gain_ * key));
  }

  // Whether a row with this key scores above `upper_bound`, beyond any rounding.
  bool is_above(double key, float upper_bound) const {
    return !(upper_bound >= offset_ - gain_ * key) && !(upper_bound >= threshold_at_key(key));
  }

  // As threshold_at_key, for the key of any row whose true score is at least `score`.
  float threshold_at_score(double score) const {
    return rounded_down(score - 3 * tolerance(offset_ - score));
  }

  // Under the Euclidean measures, bounds on the normalized squared distance at a score. The upper
  // one also covers what underflow can do to a key.
  double most_squared(float score) const { return 2 * (offset_ - score + 4 * fixed_); }
  double least_squared(float score) const { return 2 * (offset_ - score - fixed_); }

 private:
  double tolerance(double scaled_key) const { return share_ * std::fabs(scaled_key) + fixed_; }

  static float rounded_down(double value) {
    constexpr double kHuge = 0x1p126;
    if (!(value > -kHuge)) return std::numeric_limits<float>::lowest();
    return float(std::min(value - std::fabs(value) * 0x1p-22 - 0x1p-60, kHuge));
  }

  double offset_, gain_, share_, fixed_;
};

// Packed queries in memory of their own.
class QueryBlock {
 public:
  QueryBlock(int most, const Format& format, int64_t words)
      : words_(words),
        codes_(most * words + kLineWords),
        start_(most * format.starts(words)),
        factors_(3 * most) {
    float* step = factors_.data();
    packed = {0,    format.starts(words), aligned(codes_.data()), start_.data(),
              step, step + most,          step + 2 * most};
  }
  QueryBlock(const QueryBlock&) = delete;

  void append(const PackedQueries& from, int64_t query) {
    const int64_t at = packed.count++;
    std::copy_n(from.codes + query * words_, words_, packed.codes + at * words_);
    for (int64_t i = 0, starts = from.starts; i < starts; ++i) {
      packed.start[at * starts + i] = from.start[query * starts + i];
    }
    packed.step[at] = from.step[query];
    packed.length[at] = from.length[query];
    packed.residual[at] = from.residual[query];
  }

  PackedQueries packed;

 private:
  const int64_t words_;
  std::vector<uint32_t> codes_;
  std::vector<int32_t> start_;
  std::vector<float> factors_;
};

// One thread's upper bounds.
class DenseScan {
 public:
  DenseScan(const Kernel&, const Format&, const PackedRows&, int most_queries, int64_t most_rows);

  // Against `rows` rows from the packed position `first` on, which begins a tile. It ends early,
  // with bounds that mean nothing, if `team` is given and has stopped.
  void run(const PackedQueries&, int64_t first, int rows, Team* team = nullptr);

  UpperBounds operator[](int query) const {
    return {values_ + query * stride_, maxima_ + query * stride_ / 4, rows_here_};
  }

  void top_two(int queries, TopTwo* out) const {
    kernel_.top_two((*this)[0], stride_, queries, out);
  }

 private:
  const Kernel& kernel_;
  const ScanTile scan_;
  const PackedRows& rows_;
  const int64_t stride_;
  std::unique_ptr<float[]> memory_;
  float *values_, *maxima_;
  int rows_here_ = 0;
};

}  // namespace surefoot
