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
#define DEPTH 8
// The padding spreads a step's values over the banks.
#define PITCH (SIDE + 4)

// A thread fetches four neighbouring values. This is the first: (its place on the side, its step).
INLINE int2 fetched_place(bool along_inner) {
  const int thread = get_local_id(0);
  return along_inner ? (int2)(thread / 2, thread % 2 * 4) : (int2)(thread % 32 * 4, thread / 32);
}

// `left` is what remains of the operand from `first` on: (along the side, along the inner axis).
INLINE Real4 fetch(global const Real* restrict first, int stride, bool aligned, int2 left,
                   bool along_inner) {
  const int count = along_inner ? (left.x > 0 ? left.y : 0) : (left.y > 0 ? left.x : 0);
  if (aligned && count >= 4) return *(global const Real4*)first;
  Real values[4];
  EACH(i, 4) values[i] = i < count ? first[i * stride] : 0;
  return vload4(0, values);
}

INLINE void keep(Real4 values, bool along_inner, local Real4* block) {
  const int2 at = fetched_place(along_inner);
  if (along_inner) {
    local Real* out = (local Real*)block + at.y * PITCH + at.x;
    out[0] = values.x, out[PITCH] = values.y, out[2 * PITCH] = values.z, out[3 * PITCH] = values.w;
  } else {
    block[(at.y * PITCH + at.x) / 4] = values;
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
  local Real4 a_blocks[2][DEPTH * PITCH / 4], b_blocks[2][DEPTH * PITCH / 4];
  const int down = (rows - 1) / SIDE + 1, across = (columns - 1) / SIDE + 1;
  const int workgroup = get_global_id(0) / THREADS, matrix = workgroup / (down * across);
  const int top = workgroup / across % down * SIDE, left = workgroup % across * SIDE;
  // 32 neighbouring threads cover 4 x 8 blocks, which takes the fewest reads of local memory.
  const int thread = get_local_id(0);
  const int y = thread / 64 * 4 + thread % 32 / 8, x = thread / 32 % 2 * 8 + thread % 8;
  const int2 in_a = (int2)(top, 0) + fetched_place(A_ALONG_INNER);
  const int2 in_b = (int2)(left, 0) + fetched_place(B_ALONG_INNER);
  const int a_start = a_layout.x + matrix * a_layout.y, b_start = b_layout.x + matrix * b_layout.y;
  a += a_start + in_a.x * a_layout.z + in_a.y * a_layout.w;
  b += b_start + in_b.x * b_layout.w + in_b.y * b_layout.z;
  // (between the values of one fetch, across them)
  const int2 a_strides = A_ALONG_INNER ? a_layout.wz : a_layout.zw;
  const int2 b_strides = B_ALONG_INNER ? b_layout.zw : b_layout.wz;
  const bool a_aligned = a_strides.x == 1 && (a_start | a_strides.y) % 4 == 0;
  const bool b_aligned = b_strides.x == 1 && (b_start | b_strides.y) % 4 == 0;

  Real sums[8][8];
  EACH(i, 8)
    EACH(j, 8) sums[i][j] = 0;
  Real4 a_next = fetch(a, a_strides.x, a_aligned, (int2)(rows, inner) - in_a, A_ALONG_INNER);
  Real4 b_next = fetch(b, b_strides.x, b_aligned, (int2)(columns, inner) - in_b, B_ALONG_INNER);
  for (int later = inner - DEPTH, turn = 0; later > -DEPTH; later -= DEPTH, turn ^= 1) {
    keep(a_next, A_ALONG_INNER, a_blocks[turn]);
    keep(b_next, B_ALONG_INNER, b_blocks[turn]);
    a += DEPTH * a_layout.w;
    b += DEPTH * b_layout.z;
    a_next = fetch(a, a_strides.x, a_aligned, (int2)(rows, later) - in_a, A_ALONG_INNER);
    b_next = fetch(b, b_strides.x, b_aligned, (int2)(columns, later) - in_b, B_ALONG_INNER);
    barrier(CLK_LOCAL_MEM_FENCE);
    EACH(step, DEPTH) {
      Real from_a[8], from_b[8];
      read_eight(a_blocks[turn], step, y, from_a);
      read_eight(b_blocks[turn], step, x, from_b);
      EACH(i, 8)
        EACH(j, 8) sums[i][j] += from_a[i] * from_b[j];
    }
  }

  c += c_layout.x + matrix * c_layout.y;
  EACH(i, 8)
    EACH(j, 8) {
      const int row = top + i / 4 * (SIDE / 2) + 4 * y + i % 4;
      const int column = left + j / 4 * (SIDE / 2) + 4 * x + j % 4;
      if (row < rows && column < columns) c[row * c_layout.z + column * c_layout.w] = sums[i][j];
    }
}
