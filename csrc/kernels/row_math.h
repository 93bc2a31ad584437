// The float64 row routines, in plain C++ that each instruction set's file compiles for itself.
// Everything has internal linkage, so that the linker cannot hand one file another's wider code.
#pragma once

#include <math.h>
#include <string.h>
#if defined(__GNUC__) && defined(__AVX2__)
#include <immintrin.h>
#endif

#include "../kernel.h"
#include "inline.h"

namespace surefoot {
namespace {

struct Half {
  uint16_t bits;

  explicit operator double() const {
    // Placed in a float, the exponent is 112 too low; the product also normalises subnormals.
    uint32_t wide = (uint32_t(bits & 0x8000) << 16) | (uint32_t(bits & 0x7fff) << 13);
    if ((bits & 0x7c00) == 0x7c00) wide |= 0x7f800000;
    float value;
    memcpy(&value, &wide, sizeof value);
    return double(value) * 0x1p112;
  }
};

struct Bool {
  uint8_t byte;

  explicit operator double() const { return byte != 0; }
};

template <class T>
void widen(const char* __restrict from, int64_t dims, int64_t stride, double* __restrict out) {
  T value;
  if (stride == sizeof(T)) {  // a constant stride lets the compiler vectorise
    for (int64_t j = 0; j < dims; ++j) {
      memcpy(&value, from + j * int64_t(sizeof(T)), sizeof(T));
      out[j] = double(value);
    }
  } else {
    for (int64_t j = 0; j < dims; ++j) {
      memcpy(&value, from + j * stride, sizeof(T));
      out[j] = double(value);
    }
  }
}

inline double larger(double a, double b) { return a > b ? a : b; }
inline double smaller(double a, double b) { return a < b ? a : b; }

// Eight partial results, held in whatever vectors the instruction set has.
#if defined(__GNUC__)
#if defined(__AVX512F__)
constexpr int kDoubles = 8;
#elif defined(__AVX2__)
constexpr int kDoubles = 4;
#else
constexpr int kDoubles = 2;
#endif
typedef double Doubles __attribute__((vector_size(kDoubles * sizeof(double))));
inline Doubles larger(Doubles a, Doubles b) { return a > b ? a : b; }
inline Doubles smaller(Doubles a, Doubles b) { return a < b ? a : b; }
#else
constexpr int kDoubles = 1;
using Doubles = double;
#endif

inline Doubles read(const double* from) {
  Doubles value;
  memcpy(&value, from, sizeof value);
  return value;
}

// Left to itself, GCC 12 converts half a vector at a time.
inline Doubles read(const float* from) {
#if defined(__GNUC__) && defined(__AVX512F__)
  return _mm512_cvtps_pd(_mm256_loadu_ps(from));
#elif defined(__GNUC__) && defined(__AVX2__)
  return _mm256_cvtps_pd(_mm_loadu_ps(from));
#else
  double values[kDoubles];
  widen<float>(reinterpret_cast<const char*>(from), kDoubles, sizeof(float), values);
  return read(values);
#endif
}

inline void write(double* to, Doubles value) { memcpy(to, &value, sizeof value); }

// The first `count` floats, if that is above 0, and then zeros. Nothing past them is read.
#if defined(__GNUC__) && defined(__AVX512F__)
inline Doubles read_first(const float* from, int count) {
  return _mm512_cvtps_pd(_mm256_maskz_loadu_ps(__mmask8((1u << count) - 1), from));
}
#elif defined(__GNUC__) && defined(__AVX2__)
inline Doubles read_first(const float* from, int count) {
  const __m128i wanted = _mm_cmpgt_epi32(_mm_set1_epi32(count), _mm_setr_epi32(0, 1, 2, 3));
  return _mm256_cvtps_pd(_mm_maskload_ps(from, wanted));
}
#else
inline Doubles read_first(const float* from, int count) {
  float values[kDoubles] = {};
  for (int l = 0; l < kDoubles; ++l) {
    if (l < count) memcpy(values + l, from + l, sizeof(float));
  }
  return read(values);
}
#endif

struct Partials {
  static constexpr int kVectors = kPartials / kDoubles;
  Doubles part[kVectors] = {};

  template <class Join>
  double fold(Join join) const {
    double s[kPartials];
    memcpy(s, part, sizeof s);
    return join(join(join(s[0], s[1]), join(s[2], s[3])), join(join(s[4], s[5]), join(s[6], s[7])));
  }
  double sum() const {
    return fold([](double a, double b) { return a + b; });
  }
  double highest() const {
    return fold([](double a, double b) { return larger(a, b); });
  }
};

template <Measure M>
inline Doubles add_term(Doubles sum, Doubles q, Doubles x) {
  if constexpr (M == Measure::kProduct) return sum + q * x;
  if constexpr (M == Measure::kSquared) return sum + (q - x) * (q - x);
  if constexpr (M == Measure::kManhattan) return sum + larger(q - x, x - q);
  return larger(larger(q - x, x - q), sum);
}

// Adds the next kPartials terms.
template <Measure M>
inline void add_terms(Partials& s, const double* query, const double* row) {
  for (int v = 0; v < Partials::kVectors; ++v) {
    s.part[v] = add_term<M>(s.part[v], read(query + v * kDoubles), read(row + v * kDoubles));
  }
}

template <Measure M>
inline double key_of(const Partials& s) {
  if constexpr (M == Measure::kChebyshev) return s.highest();
  return M == Measure::kProduct ? 0.0 - s.sum() : s.sum();
}

template <Measure M>
inline double key(const double* query, const double* row, int64_t padded) {
  Partials s;
  for (int64_t j = 0; j < padded; j += kPartials) add_terms<M>(s, query + j, row + j);
  return key_of<M>(s);
}

template <Measure M>
void keys_of(const double* query, const double* rows, int count, int64_t padded, double* out) {
  for (int i = 0; i < count; ++i) out[i] = key<M>(query, rows + i * padded, padded);
}

void keys(Measure measure, const double* query, const double* rows, int count, int64_t padded,
          double* out) {
  switch (measure) {
    case Measure::kSquared:
    case Measure::kChord:
      return keys_of<Measure::kSquared>(query, rows, count, padded, out);
    case Measure::kProduct:
      return keys_of<Measure::kProduct>(query, rows, count, padded, out);
    case Measure::kManhattan:
      return keys_of<Measure::kManhattan>(query, rows, count, padded, out);
    case Measure::kChebyshev:
      return keys_of<Measure::kChebyshev>(query, rows, count, padded, out);
  }
}

template <Measure M>
void sparse_keys_of(const SparseTerm* term, double* out) {
  constexpr int kVectors = kSparseQueries / kDoubles;
  Doubles s[kPartials][kVectors];
  for (int partial = 0; partial < kPartials; ++partial) {
    Doubles sums[kVectors] = {};
    for (; term->partial == partial; ++term) {
      const Doubles x = term->row - Doubles{};
      for (int v = 0; v < kVectors; ++v) {
        sums[v] = add_term<M>(sums[v], read(term->queries + v * kDoubles), x);
      }
    }
    for (int v = 0; v < kVectors; ++v) s[partial][v] = sums[v];
  }
  const auto join = [](Doubles a, Doubles b) {
    return M == Measure::kChebyshev ? larger(a, b) : a + b;
  };
  for (int v = 0; v < kVectors; ++v) {
    Doubles keys = join(join(join(s[0][v], s[1][v]), join(s[2][v], s[3][v])),
                        join(join(s[4][v], s[5][v]), join(s[6][v], s[7][v])));
    if constexpr (M == Measure::kProduct) keys = 0.0 - keys;
    memcpy(out + v * kDoubles, &keys, sizeof keys);
  }
}

void sparse_keys(Measure measure, const SparseTerm* terms, double* out) {
  static constexpr void (*kByMeasure[])(const SparseTerm*, double*) = {
      sparse_keys_of<Measure::kSquared>, sparse_keys_of<Measure::kSquared>,
      sparse_keys_of<Measure::kProduct>, sparse_keys_of<Measure::kManhattan>,
      sparse_keys_of<Measure::kChebyshev>};
  kByMeasure[int(measure)](terms, out);
}

// In whole vectors, padding included. A vector that is read soon after narrower writes must wait.
inline void widen_floats(const float* from, int64_t dims, double* out) {
  const int64_t whole = dims / kPartials * kPartials;
  for (int64_t j = 0; j < whole; j += kDoubles) write(out + j, read(from + j));
  for (int v = 0; whole < dims && v < kPartials; v += kDoubles) {
    write(out + whole + v, read_first(from + whole + v, int(dims - whole) - v));
  }
}

bool load(const Matrix& matrix, int64_t row, bool unit, double* out) {
  using Widen = void (*)(const char*, int64_t, int64_t, double*);
  static constexpr Widen kByElement[] = {widen<Half>,     widen<float>,    widen<double>,
                                         widen<int8_t>,   widen<int16_t>,  widen<int32_t>,
                                         widen<int64_t>,  widen<uint8_t>,  widen<uint16_t>,
                                         widen<uint32_t>, widen<uint64_t>, widen<Bool>};
  const int64_t padded = (matrix.dims + kPartials - 1) / kPartials * kPartials;
  const char* const from = matrix.data + row * matrix.row_stride;
  if (matrix.element == Element::kF32 && matrix.dim_stride == sizeof(float)) {
    widen_floats(reinterpret_cast<const float*>(from), matrix.dims, out);
  } else {
    memset(out + padded - kPartials, 0, kPartials * sizeof(double));
    kByElement[int(matrix.element)](from, matrix.dims, matrix.dim_stride, out);
  }
  if (!unit) return true;
  const double squares = -key<Measure::kProduct>(out, out, padded);
  if (squares == 0) return false;
  const double length = sqrt(squares);
  for (int64_t j = 0; j < padded; ++j) out[j] /= length;
  return true;
}

Extent centre(double* row, const double* middle, double scale, int64_t padded) {
  Partials squares, above, below;
  for (int64_t j = 0; j < padded; j += kPartials) {
    for (int v = 0; v < Partials::kVectors; ++v) {
      const Doubles x = (read(row + j + v * kDoubles) - read(middle + j + v * kDoubles)) * scale;
      memcpy(row + j + v * kDoubles, &x, sizeof x);
      squares.part[v] += x * x;
      above.part[v] = larger(x, above.part[v]);
      below.part[v] = larger(-x, below.part[v]);
    }
  }
  return {squares.sum(), above.highest(), -below.highest()};
}

double narrow_length(const double* row, int64_t padded) {
  double most = 0;
  for (int64_t first = 0; first < padded; first += 4 * kNarrowWords) {
    Partials squares;
    for (int64_t j = first; j < padded && j < first + 4 * kNarrowWords; j += kPartials) {
      add_terms<Measure::kProduct>(squares, row + j, row + j);
    }
    double s[kPartials];
    memcpy(s, squares.part, sizeof s);
    most = larger(most, larger((s[0] + s[1]) + (s[4] + s[5]), (s[2] + s[3]) + (s[6] + s[7])));
  }
  return sqrt(most);
}

// The odd lanes add values of different pairs, and are ignored. The last pairs go one at a time, as
// their vectors would reach past the row.
double pair_peak(const double* row, int64_t padded) {
  const int64_t last = padded - kPartials;
  Partials above, below;
  for (int64_t j = 0; j < last; j += kPartials) {
    for (int v = 0; v < Partials::kVectors; ++v) {
      const Doubles sums = read(row + j + v * kDoubles) + read(row + j + v * kDoubles + 1);
      above.part[v] = larger(sums, above.part[v]);
      below.part[v] = smaller(sums, below.part[v]);
    }
  }
  double highest[kPartials], lowest[kPartials], peak = 0;
  memcpy(highest, above.part, sizeof highest), memcpy(lowest, below.part, sizeof lowest);
  for (int j = 0; j < kPartials; j += 2) {
    const double own = fabs(row[last + j] + row[last + j + 1]);
    peak = larger(larger(highest[j], -lowest[j]), larger(own, peak));
  }
  return peak;
}

inline int64_t bits_of(double value) {
  int64_t word;
  memcpy(&word, &value, sizeof word);
  return word;
}

template <class Code>
inline double round_codes(double* __restrict row, int64_t padded, double step, int offset,
                          Code* __restrict out, const char* next) {
  // Adding this leaves no bits for a fraction, and the code in the lowest ones.
  const double shift = 0x1.8p52 + offset, inverse = 1 / step;
  Partials squares;
  for (int64_t j = 0; j < padded; j += kPartials) {
    SUREFOOT_PREFETCH(next + j * sizeof(float));
    for (int v = 0; v < Partials::kVectors; ++v) {
      const int64_t at = j + v * kDoubles;
      const Doubles x = read(row + at), shifted = x * inverse + shift;
      const Doubles rest = x - (shifted - shift) * step;
      write(row + at, shifted);
      squares.part[v] += rest * rest;
    }
  }
  for (int64_t j = 0; j < padded; ++j) out[j] = Code(bits_of(row[j]));
  return squares.sum();
}

double round_int8(double* row, int64_t padded, double step, int offset, uint8_t* out,
                  const char* next) {
  return round_codes(row, padded, step, offset, out, next);
}

double round_int16(double* row, int64_t padded, double step, int16_t* out, const char* next) {
  return round_codes(row, padded, step, 0, out, next);
}

double round_float(double* __restrict row, int64_t padded, float* __restrict out) {
  for (int64_t j = 0; j < padded; ++j) {
    // Dropping tiny codes keeps products normal: subnormals are slow, or flushed, by device.
    const float code = fabs(row[j]) < 0x1p-60 ? 0.0f : float(row[j]);
    out[j] = code;
    row[j] -= code;
  }
  return 0.0 - key<Measure::kProduct>(row, row, padded);
}

bool add_digits(double* __restrict terms, int64_t count, double shift, int64_t* __restrict digits) {
  int64_t left = 0;
  for (int64_t j = 0; j < count; ++j) {
    const double shifted = terms[j] + shift, rest = terms[j] - (shifted - shift);
    digits[j] += bits_of(shifted) - bits_of(shift);
    terms[j] = rest;
    left |= bits_of(rest);
  }
  return uint64_t(left) << 1 != 0;  // whatever the sign of zero
}

}  // namespace
}  // namespace surefoot
