// c = a b, for stacks of matrices of `Real` with any strides. Each entry is a plain sum.
//
// A workgroup makes SIDE x SIDE entries, and a thread 8 x 8 of them, as four blocks of 4 x 4. The
// next DEPTH steps are fetched into registers while these are multiplied from local memory.

#if FLOAT64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
typedef double Real;
typedef double4 Real4;
#else
typedef float Real;
typedef float4 Real4;
#endif

#define THREADS 256
#define FETCHED (SIDE * DEPTH / THREADS)
// The padding spreads a step's values over the banks.
#define PITCH (SIDE + 4)

// Of the i-th value that this thread fetches: (its place along the side, its step). Neighbouring
// threads read neighbouring values.
INLINE int2 fetched_place(bool along_inner, int i) {
  const int at = get_local_id(0) + i * THREADS;
  return along_inner ? (int2)(at / DEPTH, at % DEPTH) : (int2)(at % SIDE, at / SIDE);
}

// `strides` and `left`, what remains of the operand, are (along the side, along the inner axis).
INLINE void fetch(global const Real* restrict corner, int2 strides, int2 left, bool along_inner,
                  Real* values) {
  EACH(i, FETCHED) {
    const int2 at = fetched_place(along_inner, i);
    values[i] = at.x < left.x && at.y < left.y ? corner[at.x * strides.x + at.y * strides.y] : 0;
  }
}

INLINE void keep(const Real* values, bool along_inner, local Real4* block) {
  EACH(i, FETCHED) {
    const int2 at = fetched_place(along_inner, i);
    ((local Real*)block)[at.y * PITCH + at.x] = values[i];
  }
}

INLINE void read_eight(local const Real4* block, int step, int first, Real* values) {
  vstore4(block[step * (PITCH / 4) + first], 0, values);
  vstore4(block[step * (PITCH / 4) + first + SIDE / 8], 1, values);
}

// A layout is (offset, and the strides of matrices, rows and columns), in values.
kernel WORKGROUP_OF(THREADS) void multiply(global const Real* restrict a, int4 a_layout,
                                           global const Real* restrict b, int4 b_layout,
                                           global Real* restrict c, int4 c_layout, int rows,
                                           int inner, int columns) {
  local Real4 a_block[DEPTH * PITCH / 4], b_block[DEPTH * PITCH / 4];
  const int down = (rows - 1) / SIDE + 1, across = (columns - 1) / SIDE + 1;
  const int workgroup = get_global_id(0) / THREADS, matrix = workgroup / (down * across);
  const int top = workgroup / across % down * SIDE, left = workgroup % across * SIDE;
  // 32 neighbouring threads cover 4 x 8 blocks, which takes the fewest reads of local memory.
  const int thread = get_local_id(0);
  const int y = thread / 64 * 4 + thread % 32 / 8, x = thread / 32 % 2 * 8 + thread % 8;
  a += a_layout.x + matrix * a_layout.y + top * a_layout.z;
  b += b_layout.x + matrix * b_layout.y + left * b_layout.w;

  Real sums[8][8], a_next[FETCHED], b_next[FETCHED];
  EACH(i, 8)
    EACH(j, 8) sums[i][j] = 0;
  fetch(a, a_layout.zw, (int2)(rows - top, inner), A_ALONG_INNER, a_next);
  fetch(b, b_layout.wz, (int2)(columns - left, inner), B_ALONG_INNER, b_next);
  for (int remaining = inner; remaining > 0; remaining -= DEPTH) {
    keep(a_next, A_ALONG_INNER, a_block);
    keep(b_next, B_ALONG_INNER, b_block);
    barrier(CLK_LOCAL_MEM_FENCE);
    a += DEPTH * a_layout.w;
    b += DEPTH * b_layout.z;
    fetch(a, a_layout.zw, (int2)(rows - top, remaining - DEPTH), A_ALONG_INNER, a_next);
    fetch(b, b_layout.wz, (int2)(columns - left, remaining - DEPTH), B_ALONG_INNER, b_next);
    EACH(step, DEPTH) {
      Real from_a[8], from_b[8];
      read_eight(a_block, step, y, from_a);
      read_eight(b_block, step, x, from_b);
      EACH(i, 8)
        EACH(j, 8) sums[i][j] += from_a[i] * from_b[j];
    }
    barrier(CLK_LOCAL_MEM_FENCE);
  }

  c += c_layout.x + matrix * c_layout.y;
  EACH(i, 8)
    EACH(j, 8) {
      const int row = top + i / 4 * (SIDE / 2) + 4 * y + i % 4;
      const int column = left + j / 4 * (SIDE / 2) + 4 * x + j % 4;
      if (row < rows && column < columns) c[row * c_layout.z + column * c_layout.w] = sums[i][j];
    }
}
