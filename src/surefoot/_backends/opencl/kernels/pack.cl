// Rounds rows and queries to codes, and measures the factors of _protocols/bounds.py. It follows
// formula.cl, and codes.cl gives the layout. A row has one thread, and a query a whole workgroup.

// (x - centre) * scale. A null `centre` is zero.
typedef struct {
  Vector vector;
  global const double8* centre;
  double divisor, scale;
  int first,
      stride;  // this thread takes eight values from `first` on, and from each `stride` later
} Normalized;

INLINE Normalized normalized(Vector v, global const double8* centre, double scale) {
  const Normalized result = {v, centre, divisor_of(v), scale, 0, 8};
  return result;
}

INLINE double8 load_normalized(Normalized v, int first) {
  if (first >= v.vector.dims) return 0;
  const double8 values = load_widened(v.vector, first, v.divisor);
  return (v.centre ? values - v.centre[first / 8] : values) * v.scale;
}

// This thread's part of the squared length, and of the peak, a negative one counting 127/128 of
// its size. A zero vector under cosine counts as a unit vector along an axis of its own.
INLINE double2 extent_of(Normalized v) {
  double8 squares = 0, peak = 0;
  ROLLED for (int first = v.first; first < v.vector.dims; first += v.stride) {
    const double8 values = load_normalized(v, first);
    squares += values * values;
    peak = fmax(peak, fmax(values, values * (-127.0 / 128)));
  }
  const double own_axis = v.divisor == 0 && v.first == 0 ? v.scale * v.scale : 0;
  return (double2)(tree_sum(squares) + own_axis, greatest(peak));
}

INLINE float step_for(double peak, double grid, int integer) {
  return integer ? fmax((float)(peak <= 127 * grid ? grid : peak / 127), (float)TINY) : 1;
}

INLINE float rounded_up(double value) { return value * (1 + MARGIN); }

// Writes the codes of the vector at this position, and returns this thread's part of its residual,
// which is squared if the scan is a product.
INLINE double encode(Normalized v, float step, int measure, double rounding, int integer,
                     global uint* codes, int position, int chunks) {
  const int words = integer ? INT8_CHUNK_WORDS : FLOAT32_CHUNK_WORDS;
  const int width = chunks * words * (integer ? 4 : 1);
  codes += ((size_t)(position / TILE) * chunks * TILE + position % TILE) * words;
  const double inverse = 1.0 / step;
  double8 lost = 0;
  ROLLED for (int first = v.first; first < width; first += v.stride) {
    const double8 values = load_normalized(v, first);
    double8 kept;
    if (integer) {
      kept = clamp(rint(values * inverse), -128.0, 127.0);
      global uint* out = codes + first / 4 / words * TILE * words + first / 4 % words;
      *(global char8*)out = convert_char8(convert_int8(kept));
    } else {
      const float8 narrow = convert_float8(select(values, (double8)0, fabs(values) < TINY));
      kept = convert_double8(narrow);
      global float4* out = (global float4*)(codes + first * TILE);
      out[0] = narrow.lo;
      if (first + 4 < width) out[TILE] = narrow.hi;
    }
    const double8 rest = values - kept * (double)step;
    if (measure <= PRODUCT) {
      lost += rest * rest;
    } else {
      const double8 error = fabs(rest) + rounding * fabs(values);
      lost = measure == MANHATTAN ? lost + error : fmax(lost, error);
    }
  }
  return measure == CHEBYSHEV ? greatest(lost) : tree_sum(lost);
}

// Over the workgroup: the sum of the first `summed` components, and the greatest of the others.
INLINE double4 reduce(double4 own, int summed, local double4* shared) {
  const int thread = get_local_id(0);
  const long4 sums = (long4)(0, 1, 2, 3) < (long4)summed;
  shared[thread] = own;
  barrier(CLK_LOCAL_MEM_FENCE);
  if (thread < 4) {
    ROLLED for (int i = thread + 4; i < (int)get_local_size(0); i += 4) {
      own = select(fmax(own, shared[i]), own + shared[i], sums);
    }
    shared[thread] = own;
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  own = shared[0];
  ROLLED for (int i = 1; i < 4; i++) own = select(fmax(own, shared[i]), own + shared[i], sums);
  return own;
}

// A workgroup takes half a tile. Past the last row, the codes are zeros. The rows are packed in
// `order`, or as they lie if that is null, from the `first` position on.
kernel WORKGROUP_OF(HALF_TILE) void pack_rows(global const uchar* matrix, int type, int dims,
                                              int count, int measure, global const double8* centre,
                                              double scale, double grid, double rounding,
                                              int integer, int chunks, global uint* codes,
                                              global const int* order, int first,
                                              global float* biases, global Factors* row_factors) {
  local double4 extents[HALF_TILE], residuals[HALF_TILE];
  const int me = get_global_id(0), position = first + me;
  const bool live = me < count;
  const Vector row = vector_at(matrix, type, live ? dims : 0, live && order ? order[me] : me);
  const Normalized v = normalized(row, centre, live ? scale : 0);
  const double2 extent = extent_of(v);
  const float bias = (measure <= CHORD ? extent.x * ((MARGIN - 1) / 2) : 0) + TINY;
  biases[position] = live ? bias : -INFINITY;
  const double4 own = live ? (double4)(extent, bias, -bias) : (double4)(0, 0, -INFINITY, -INFINITY);
  const double4 most = reduce(own, 0, extents);

  const float step = step_for(most.y, grid, integer);
  const double lost = encode(v, step, measure, rounding, integer, codes, position, chunks);
  const double residual = reduce((double4)(measure <= PRODUCT ? sqrt(lost) : lost), 0, residuals).x;
  if (get_local_id(0) == 0) {
    const double length = sqrt(most.x);
    const double slack = (measure <= CHORD ? most.x * (2 * MARGIN) : 0) + 2 * TINY;
    const Factors factors = {
        step,
        live ? most.z : 0,
        rounded_up(residual + (measure <= PRODUCT ? rounding * (length + residual) : 0)),
        measure <= PRODUCT ? rounded_up(length) : 1,
        rounded_up(slack),
        me + HALF_TILE > count ? HUGE_BOUND : rounded_up(slack + (most.z + most.w)),
    };
    row_factors[position / HALF_TILE] = factors;
  }
}

// Writes the vector that the formula reads, padded to whole double8s, to `widened` [query]. With
// null `codes` and no `chunks`, that is all. `terms` is [3][count]: see `Prepared`.
kernel WORKGROUP_OF(QUERY_THREADS) void pack_queries(global const uchar* matrix, int type, int dims,
                                                     int count, int measure,
                                                     global const double8* centre, double scale,
                                                     double grid, double rounding, int integer,
                                                     int chunks, global uint* codes,
                                                     global double8* widened,
                                                     global float4* factors, global double* terms) {
  local double4 peaks[QUERY_THREADS], extents[QUERY_THREADS], residuals[QUERY_THREADS];
  const int me = get_global_id(0) / QUERY_THREADS, thread = get_local_id(0);
  const int eights = (dims + 7) / 8;
  widened += (size_t)me * eights;
  Normalized v = normalized(vector_at(matrix, type, dims, me), centre, scale);
  v.first = 8 * thread;
  v.stride = 8 * QUERY_THREADS;
  double peak = 0;
  ROLLED for (int i = thread; i < eights; i += QUERY_THREADS) {
    const double8 values = widened[i] = load_widened(v.vector, 8 * i, v.divisor);
    peak = fmax(peak, greatest(fabs(values)));
  }
  peak = reduce((double4)peak, 0, peaks).x;
  if (!codes) v.vector.dims = 0;

  double offset = 0, gain = scale, size = 0;
  if (measure == PRODUCT && codes) {
    // Scaling a query keeps its order of rows, so each is brought to a peak near 1.
    v.centre = 0;
    v.scale = peak > 0 ? 1 / as_double(as_long(peak) >> 52 << 52) : 1;
    gain *= v.scale;
    grid = 0;
    ROLLED for (int i = thread; i < eights; i += QUERY_THREADS) {
      const double8 products = widened[i] * v.scale * (centre[i] * scale);
      offset -= tree_sum(products);
      size += tree_sum(fabs(products));
    }
  }
  const double4 whole = reduce((double4)(offset, size, extent_of(v)), 3, extents);
  double2 extent = whole.zw;
  offset = measure <= CHORD ? extent.x / 2 : whole.x;
  size = measure <= CHORD ? extent.x / 2 : whole.y;
  if (measure <= CHORD) gain = scale * scale / 2;
  if (!(extent.x <= FARTHEST * FARTHEST)) {
    offset = NAN;
    extent = 0;
    v.vector.dims = 0;
  }

  const float step = step_for(extent.y, grid, integer);
  const double own = encode(v, step, measure, rounding, integer, codes, me, chunks);
  const double lost = reduce((double4)own, measure != CHEBYSHEV, residuals).x;
  if (thread == 0 && codes) {
    const double residual = measure <= PRODUCT ? sqrt(lost) : lost;
    const float length = measure <= PRODUCT ? rounded_up(sqrt(extent.x) + residual) : 1;
    factors[me] = (float4)(step, length, rounded_up(residual), 0);
    terms[me] = offset;
    terms[count + me] = gain;
    terms[2 * count + me] = size;
  }
}
