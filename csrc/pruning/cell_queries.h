// Some of a block's queries, packed side by side for the scan of one cell.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "../candidates.h"
#include "../widened.h"
#include "bounds.h"
#include "scan.h"

namespace surefoot {

// A score is at most `shift` plus `ratio` times the score about the cell's centre, and at least
// `slack` less.
struct Rescaling {
  double shift, ratio, slack;  // the ratio is a power of two
  double inverse = 1 / ratio;

  float upper_bound(float local) const {
    const double score = shift + ratio * local;
    return float(score + std::fabs(score) * 0x1p-22 + 0x1p-60);
  }
  // How far under an upper bound the score may be, if the local one may be `error` under its own.
  float gap(float upper_bound, double error) const {
    return float(ratio * error + slack + std::fabs(upper_bound) * 0x1p-21 + 0x1p-59);
  }
  // No lower local score can reach the threshold.
  float threshold(float global) const {
    if (global == kInfinity) return kInfinity;
    const double local = (global - shift) * inverse;
    return float(
        std::clamp<double>(local - std::fabs(local) * 0x1p-22 - 0x1p-60, kLowest, -kLowest));
  }
};

class CellQueries {
 public:
  // `block` lists `count` queries, of which at most `most` are chosen at once.
  CellQueries(const Kernel& kernel, const Format& format, const Vectors& vectors,
              const int32_t* block, int64_t count, int64_t most)
      : kernel_(kernel),
        format_(format),
        vectors_(vectors),
        block_(block),
        padded_(vectors.queries.padded()),
        words_(format.words(vectors.queries.dims)),
        chosen_(format, words_, most),
        all_(format, words_, vectors.centres ? 0 : count),
        origin_(padded_),
        rescalings_(most) {
    if (vectors.centres) {
      values_.resize(most * padded_);
      for (int64_t i = 0; i < count; ++i)
        squares_.push_back(squared_length(kernel, vector(i), padded_));
    } else {
      values_.resize(count * padded_);
      for (int64_t i = 0; i < count; ++i) std::copy_n(vector(i), padded_, &values_[i * padded_]);
      pack(count, origin_.data(), all_);
    }
  }

  // `places` are in the block.
  const PackedQueries& choose(int64_t cell, const int32_t* places, int count) {
    vectors_.centres ? pack_about(vectors_.centres + cell * padded_, places, count)
                     : copy(places, count);
    return chosen_.queries;
  }

  // Its shift is NaN for a query that is too far from the centre.
  const Rescaling& rescaling(int chosen) const { return rescalings_[chosen]; }

 private:
  struct Buffers {
    Buffers(const Format& format, int64_t words, int64_t size)
        : codes(size * words + kLineWords),
          start(size * format.starts(words)),
          factors(3 * size),
          terms(3 * size),
          queries{size,           format.starts(words),  aligned(codes.data()),    start.data(),
                  factors.data(), factors.data() + size, factors.data() + 2 * size} {}

    std::vector<uint32_t> codes;
    std::vector<int32_t> start;
    std::vector<float> factors;
    std::vector<double> terms;
    PackedQueries queries;
  };

  const double* vector(int64_t place) const {
    const Matrix& all = vectors_.queries;
    return reinterpret_cast<const double*>(all.data + block_[place] * all.row_stride);
  }

  void pack(int64_t count, const double* centre, Buffers& out) {
    Matrix some = vectors_.queries;
    some.data = reinterpret_cast<const char*>(values_.data()),
    some.rows = out.queries.count = count;
    Team alone(1, nullptr);
    pack_queries(kernel_, some, {centre, 1, vectors_.grid}, format_, out.queries, out.terms.data(),
                 alone);
  }

  // docs/exactness.md derives the allowance.
  void pack_about(const double* centre, const int32_t* places, int count) {
    for (int i = 0; i < count; ++i) std::copy_n(vector(places[i]), padded_, &values_[i * padded_]);
    pack(count, centre, chosen_);
    const double centre_squares = squared_length(kernel_, centre, padded_);
    for (int i = 0; i < count; ++i) {
      const double offset = chosen_.terms[i], own = squares_[places[i]];
      if (format_.measure == Measure::kProduct) {
        const double ratio = 1 / chosen_.terms[count + i];
        const double allowance = 0x1p-24 * std::sqrt(own * centre_squares);
        rescalings_[i] = {allowance - ratio * offset, ratio, 2 * allowance};
      } else if (vectors_.from_keys) {
        const double allowance = 0x1p-23 * offset + 0x1p-76 * (own + centre_squares);
        rescalings_[i] = {allowance - offset, 1, 2 * allowance};
      } else {
        const double allowance = 0x1p-24 * (own + centre_squares);
        rescalings_[i] = {allowance + own / 2 - offset, 1, 2 * allowance};
      }
    }
  }

  void copy(const int32_t* places, int count) {
    const PackedQueries &from = all_.queries, &to = chosen_.queries;
    for (int i = 0; i < count; ++i) {
      const int64_t at = places[i];
      std::copy_n(from.codes + at * words_, words_, to.codes + i * words_);
      std::copy_n(from.start + at * from.starts, from.starts, to.start + i * from.starts);
      to.step[i] = from.step[at], to.length[i] = from.length[at],
      to.residual[i] = from.residual[at];
      const double gain = format_.measure == Measure::kProduct ? all_.terms[from.count + at] : 1;
      rescalings_[i] = {0 * all_.terms[at], 1 / gain, 0};
    }
  }

  const Kernel& kernel_;
  const Format& format_;
  const Vectors& vectors_;
  const int32_t* const block_;
  const int64_t padded_, words_;
  Buffers chosen_, all_;
  const std::vector<double> origin_;
  std::vector<double> values_, squares_;
  std::vector<Rescaling> rescalings_;
};

}  // namespace surefoot
