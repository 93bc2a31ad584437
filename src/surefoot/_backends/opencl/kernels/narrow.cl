// Lists the few rows of a range that may be among a query's best k. It follows formula.cl.
//
// A workgroup takes up to THREADS queries that share a range, and passes over it twice in float32.
// The first pass keeps the least key of each of GROUPS groups of rows: the k-th least of those is
// an upper bound on the k-th key. The second lists the rows that may be within the bound. Vectors
// are centred on the first query. docs/exactness.md derives the error bound.

#define STEP 32
#define LONGEST 0x1p100f
#define UNDERFLOW 0x1p-100f

INLINE float sum_of(float8 values) {
  const float4 four = values.lo + values.hi;
  return (four.x + four.y) + (four.z + four.w);
}

INLINE float4 with_terms(float4 sum, float4 q, float4 x) {
  const float4 gap = q - x;
  if (MEASURE == PRODUCT) return fma(-q, x, sum);
  if (MEASURE == MANHATTAN) return sum + fabs(gap);
  return MEASURE == CHEBYSHEV ? fmax(sum, fabs(gap)) : fma(gap, gap, sum);
}

INLINE float8 centred(double8 values, global const double8* centre, int chunk) {
  return convert_float8(MEASURE == PRODUCT ? values : values - centre[chunk]);
}

// A block is its first query, how many it has, and the start and count of their range in `listed`.
// `lists` is [query][PIECE]. A count above PIECE means that the list is of no use.
kernel WORKGROUP_OF(THREADS) void narrow_ranges(global const uchar* matrix, int type, int dims,
                                                global const double8* widened,
                                                global const int* blocks, global const int* listed,
                                                int k, global int* lists, global int* counts) {
  local float least[GROUPS][THREADS], lengths[STEP];
  local float4 columns[8][STEP / 4];
  local int zero[STEP];
  const int thread = get_local_id(0), chunks = (dims + 7) / 8;
  const int4 block = vload4(get_global_id(0) / THREADS, blocks);
  const size_t me = block.x + min(thread, block.y - 1);
  global const double8 *query = widened + me * chunks, *centre = widened + (size_t)block.x * chunks;
  float squares = 0, magnitudes = 0, longest = 0, threshold = 0;
  bool zero_query = COSINE;
  ROLLED for (int chunk = 0; chunk < chunks; chunk++) {
    const float8 q = centred(query[chunk], centre, chunk);
    squares += sum_of(q * q);
    magnitudes += sum_of(fabs(q));
    zero_query &= !any(query[chunk] != 0);
  }
  ROLLED for (int group = 0; group < GROUPS; group++) least[group][thread] = INFINITY;

  int count = 0;
  ROLLED for (int pass = 0; pass < 2; pass++) {
    ROLLED for (int first = 0; first < block.w; first += STEP) {
      const int place = min(first + thread % STEP, block.w - 1);
      const Vector row = vector_at(matrix, type, dims, listed[block.z + place]);
      const double divisor = thread < STEP ? divisor_of(row) : 1;
      float4 sums[STEP / 4];
      EACH(i, STEP / 4) sums[i] = 0;
      float length = 0;
      ROLLED for (int chunk = 0; chunk < chunks; chunk++) {
        float values[8];
        barrier(CLK_LOCAL_MEM_FENCE);
        if (thread < STEP) {
          const float8 x = centred(load_widened(row, 8 * chunk, divisor), centre, chunk);
          lengths[thread] = length += sum_of(x * x);
          zero[thread] = divisor == 0;
          vstore8(x, 0, values);
          EACH(j, 8) ((local float*)columns[j])[thread] = values[j];
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        vstore8(centred(query[chunk], centre, chunk), 0, values);
        ROLLED for (int j = 0; j < min(8, dims - 8 * chunk); j++) {
          EACH(i, STEP / 4) sums[i] = with_terms(sums[i], values[j], columns[j][i]);
        }
      }
      float keys[STEP];
      EACH(i, STEP / 4) vstore4(sums[i], i, keys);
      // Shuffled, or the neighbours on a grid would share a few groups.
      const int shuffle = (first / GROUPS % 4096) * 40503 >> 8;
      ROLLED for (int i = 0; i < min(STEP, block.w - first); i++) {
        const float key = COSINE && (zero_query || zero[i]) ? ZERO_VECTOR_KEY : keys[i];
        if (pass == 0) {
          local float* lowest = &least[((first + i) ^ shuffle) & (GROUPS - 1)][thread];
          *lowest = fmin(*lowest, key);
          longest = fmax(longest, lengths[i] < LONGEST ? lengths[i] : INFINITY);
        } else if (key <= threshold && count++ < PIECE && thread < block.y) {
          lists[me * PIECE + count - 1] = listed[block.z + first + i];
        }
      }
    }

    float bound = -INFINITY;
    ROLLED for (int group = 0; group < GROUPS * (pass == 0); group++) {
      const float own = least[group][thread];
      int below = 0;
      for (int other = 0; other < GROUPS; other++) below += least[other][thread] < own;
      bound = below < k ? fmax(bound, own) : bound;
    }
    const float rounding = (dims + 16) * 0x1p-21f, relative = 1.125f * (2 * rounding + 0x1p-10f);
    float absolute =
        UNDERFLOW + (MEASURE >= MANHATTAN ? magnitudes * 0x1p-22f : squares * 0x1p-32f);
    if (MEASURE == PRODUCT) {
      absolute = rounding * sqrt(squares + UNDERFLOW) * sqrt(longest + UNDERFLOW);
    }
    bound += absolute;
    bound += fabs(bound) * relative;
    threshold = fmin(bound + fabs(bound) * relative + absolute, FLT_MAX);
  }
  if (thread < block.y) counts[me] = squares + longest < LONGEST ? count : PIECE + 1;
}
