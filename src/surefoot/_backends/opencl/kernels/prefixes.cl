// Takes vectors' prefixes, as `Prefix` in _protocols/pruning.py gives them. It follows pack.cl.
//
// A workgroup takes VECTORS vectors. Eight threads load each, and then a thread sums for one axis.

#define PROJECT_THREADS (8 * VECTORS)

INLINE double sum_of_eight(double own, local double* shared) {
  barrier(CLK_LOCAL_MEM_FENCE);
  shared[get_local_id(0)] = own;
  barrier(CLK_LOCAL_MEM_FENCE);
  return tree_sum(vload8(get_local_id(0) / 8, shared));
}

// Of the `count` rows from `first_row` on in `order`, or else of the queries that have these
// `terms`. `axes` has the tail as its last row. `slack` is the prefix's own.
kernel WORKGROUP_OF(PROJECT_THREADS) void project(
    global const uchar* matrix, int type, int dims, int count, int measure,
    global const double8* centre, double scale, global const double* axes, int width,
    global double* out, global const int* order, int first_row, global double* terms,
    global float* slacks, float own_slack, float least_slack) {
  local double staged[8 * 8][VECTORS], shared[PROJECT_THREADS];
  const int thread = get_local_id(0), part = thread % 8, me = get_global_id(0) / 8;
  const int first_vector = me - thread / 8;
  const bool live = me < count;
  const int row = live && order ? order[first_row + me] : me;
  Normalized v = normalized(vector_at(matrix, type, live ? dims : 0, row), centre, scale);
  if (terms && measure == PRODUCT) {
    v.centre = 0;
    v.scale = live ? terms[count + me] / scale : 0;
  }

  ROLLED for (int first_axis = 0; first_axis < width; first_axis += PROJECT_THREADS) {
    const int axis = min(first_axis + thread, width - 1);
    double sums[VECTORS] = {0};
    ROLLED for (int first = 0; first < dims; first += 8 * 8) {
      double values[8];
      vstore8(load_normalized(v, first + 8 * part), 0, values);
      barrier(CLK_LOCAL_MEM_FENCE);
      EACH(i, 8) staged[8 * part + i][thread / 8] = values[i];
      barrier(CLK_LOCAL_MEM_FENCE);
      for (int column = 0; column < min(8 * 8, dims - first); column++) {
        const double weight = axes[(first + column) * width + axis];
        EACH(j, VECTORS) sums[j] = fma(staged[column][j], weight, sums[j]);
      }
    }
    EACH(j, VECTORS) {
      const bool wanted = first_vector + j < count && first_axis + thread < width;
      if (wanted) out[(size_t)(first_vector + j) * width + axis] = sums[j];
    }
  }
  barrier(CLK_GLOBAL_MEM_FENCE);

  v.first = 8 * part;
  v.stride = 8 * 8;
  out += (size_t)me * width;
  double kept = 0;
  ROLLED for (int i = part; live && i < width; i += 8) kept = fma(out[i], out[i], kept);
  const double whole = sum_of_eight(extent_of(v).x, shared);
  const double rest =
      sqrt(fmax(whole * (1 + TAIL_MARGIN) - sum_of_eight(kept, shared), 0) + 0x1p-900);
  ROLLED for (int i = part; live && i < width; i += 8) out[i] += rest * axes[dims * width + i];
  if (terms && live && part == 0) {
    // A prefix is a little longer than its query, and so may be the first to be too far.
    const bool near = whole <= FARTHEST * FARTHEST / 2;
    if (!near) terms[me] = NAN;
    slacks[me] = near ? rest * fmax(rest * own_slack, (double)least_slack) : 0;
  }
}
