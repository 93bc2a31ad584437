// The float64 formula of _protocols/metrics.py. A double8 holds its eight partial sums.
//
// Without ANY_TYPE a matrix is float32, and without COSINE the measure is not CHORD. Leaving those
// out nearly halves the time that a first search waits for the compiler.

#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#pragma OPENCL FP_CONTRACT OFF

// One vector of a matrix in C order. The matrix is followed by room for eight more values.
typedef struct {
  global const uchar* matrix;
  size_t start;
  int type, dims;
} Vector;

INLINE Vector vector_at(global const uchar* matrix, int type, int dims, int row) {
  const Vector vector = {matrix, (size_t)row * dims, type, dims};
  return vector;
}

#define LOAD_AS(T) convert_double8(vload8(0, (global const T*)matrix + at))

NOINLINE double8 load_any(global const uchar* matrix, int type, size_t at) {
  if (type == FLOAT64) return LOAD_AS(double);
  if (type == FLOAT16) return convert_double8(vload_half8(0, (global const half*)matrix + at));
  if (type == UINT8) return LOAD_AS(uchar);
  if (type == UINT16) return LOAD_AS(ushort);
  if (type == UINT32) return LOAD_AS(uint);
  if (type == UINT64) return LOAD_AS(ulong);
  if (type == INT8) return LOAD_AS(char);
  if (type == INT16) return LOAD_AS(short);
  return type == INT32 ? LOAD_AS(int) : LOAD_AS(long);
}

NOINLINE double8 divided(double8 values, double divisor) { return values / divisor; }

// Eight values from `first` on, and zeros past the end.
INLINE double8 load_values(Vector v, int first) {
  const size_t at = v.start + first;
  double8 values;
  if (ANY_TYPE) {
    values = load_any(v.matrix, v.type, at);
  } else if (v.dims % 4 == 0) {
    global const float4* aligned = (global const float4*)v.matrix + at / 4;
    values = convert_double8((float8)(aligned[0], aligned[1]));
  } else {
    values = convert_double8(vload8(0, (global const float*)v.matrix + at));
  }
  if (first + 8 <= v.dims) return values;
  return select((double8)0, values, (long8)(0, 1, 2, 3, 4, 5, 6, 7) < (long8)(v.dims - first));
}

INLINE double tree_sum(double8 partial) {
  const double4 four = partial.even + partial.odd;
  const double2 two = four.even + four.odd;
  return two.x + two.y;
}

INLINE double greatest(double8 values) {
  const double4 four = fmax(values.even, values.odd);
  return fmax(fmax(four.x, four.y), fmax(four.z, four.w));
}

// What divides a vector under cosine, where 0 marks a zero vector. It is 1 under other measures.
INLINE double divisor_of(Vector v) {
  if (!COSINE) return 1;
  double8 partial = 0;
  ROLLED for (int first = 0; first < v.dims; first += 8) {
    const double8 values = load_values(v, first);
    partial += values * values;
  }
  return sqrt(tree_sum(partial));
}

INLINE double8 load_widened(Vector v, int first, double divisor) {
  const double8 values = load_values(v, first);
  return divisor == 1 || divisor == 0 ? values : divided(values, divisor);
}

// For one partial sum, or for all eight.
#define ADD_TERMS(partial, q, x, measure) \
  if (measure == PRODUCT) {               \
    partial += q * x;                     \
  } else if (measure == MANHATTAN) {      \
    partial += fabs(q - x);               \
  } else if (measure == CHEBYSHEV) {      \
    partial = fmax(partial, fabs(q - x)); \
  } else {                                \
    partial += (q - x) * (q - x);         \
  }

// `zero`: whether either vector is all zeros.
INLINE double key_of(double8 partial, bool zero, int measure) {
  if (COSINE && zero) return ZERO_VECTOR_KEY;
  if (measure == CHEBYSHEV) return greatest(partial);
  const double sum = tree_sum(partial);
  return measure != PRODUCT ? sum : sum == 0 ? 0 : -sum;
}

// `query` is widened, and padded with zeros.
INLINE double exact_key(global const double8* query, Vector row, int measure) {
  const double divisor = divisor_of(row);
  double8 partial = 0;
  long8 query_bits = 0;
  ROLLED for (int first = 0; first < row.dims; first += 8) {
    const double8 q = query[first / 8], x = load_widened(row, first, divisor);
    ADD_TERMS(partial, q, x, measure);
    query_bits |= as_long8(q);
  }
  return key_of(partial, divisor == 0 || !any(query_bits << 1 != 0), measure);
}
