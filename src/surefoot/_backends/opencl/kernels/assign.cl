// k-means' use of the formula, which gpu_common/assigner.py explains. It follows formula.cl.
//
// Each kernel takes the rows' matrix first. Buffers of centres have room for eight more values.

#define MATRIX global const uchar *matrix, int type, int dims, int count
#define GROUPS (TILE / GROUP)

INLINE double8 load_float64(global const double* values, int first, int dims) {
  const long8 inside = (long8)(0, 1, 2, 3, 4, 5, 6, 7) < (long8)(dims - first);
  return select((double8)0, vload8(0, values + first), inside);
}

INLINE double key_to(Vector row, double divisor, global const double* centre) {
  double8 partial = 0;
  _Pragma("unroll 2") for (int first = 0; first < row.dims; first += 8) {
    const double8 values = load_values(row, first);
    const double8 gaps =
        (COSINE ? values / divisor : values) - load_float64(centre, first, row.dims);
    partial += gaps * gaps;
  }
  return tree_sum(partial);
}

#define KEY_OF(row, centre)                                              \
  key_to(vector_at(matrix, type, dims, row), COSINE ? divisors[row] : 1, \
         widened + (size_t)(centre) * dims)

kernel WORKGROUP_OF(THREADS) void find_divisors(MATRIX, global double* divisors) {
  const int row = get_global_id(0);
  if (row < count) divisors[row] = divisor_of(vector_at(matrix, type, dims, row));
}

kernel WORKGROUP_OF(THREADS) void widen_centres(MATRIX, global const double* centres, int k,
                                                global double* widened) {
  if (get_global_id(0) >= k) return;
  const size_t start = get_global_id(0) * dims;
  double8 partial = 0;
  ROLLED for (int first = 0; first < dims; first += 8) {
    const double8 values = load_float64(centres + start, first, dims);
    partial += values * values;
  }
  const double divisor = sqrt(tree_sum(partial));
  for (int i = 0; i < dims; i++) widened[start + i] = centres[start + i] / divisor;
}

// Writes `columns` [centre][size, bias]. A centre that is too far is always a candidate.
kernel WORKGROUP_OF(TILE) void size_centres(MATRIX, global const float4* factors,
                                            global const double* offsets, int k,
                                            global const double* numbers, global float2* columns,
                                            global int* status) {
  const int own = get_global_id(0);
  const float4 factor = factors[own];
  const double offset = own < k ? offsets[own] : 0;
  const double bias = isnan(offset) ? HUGE_BOUND : offset * (MARGIN - 1) + TINY;
  columns[own] = (float2)(factor.x, own < k ? (float)bias : (float)-HUGE_BOUND);
  const double each = (1 + MARGIN) / factor.x;
  const float lost = (factor.z + numbers[ROUNDING] * factor.y) * each, longest = factor.y * each;
  atomic_max(status + RESIDUAL_RATIO, as_int(lost));
  atomic_max(status + LENGTH_RATIO, as_int(longest));
}

kernel WORKGROUP_OF(THREADS) void find_keys(MATRIX, global const double* divisors,
                                            global const double* widened, global const int* labels,
                                            global double* keys) {
  const int row = get_global_id(0);
  if (row < count) keys[row] = KEY_OF(row, labels[row]);
}

// For a row that it lists, it leaves the key, and a threshold in place of the best bound.
kernel WORKGROUP_OF(THREADS) void certify(MATRIX, global const double* divisors,
                                          global const double* widened, global const int* labels,
                                          global double* keys, global int* status,
                                          global const double* offsets,
                                          global const double* numbers, global float2* bounds,
                                          global const int* doubtful, global int* uncertified) {
  if (get_global_id(0) >= status[DOUBTFUL]) return;
  const int row = doubtful[get_global_id(0)];
  const double key = KEY_OF(row, labels[row]), offset = offsets[row], scaled = numbers[GAIN] * key;
  const double least =
      offset - scaled - (numbers[RELATIVE] * (offset + scaled) + numbers[ABSOLUTE]);
  if (!(least <= bounds[row].x)) status[FAULT] = 1;
  if (bounds[row].y < least) return;
  bounds[row].x = fmax(least - fabs(least) * MARGIN - TINY, -HUGE_BOUND / 2);
  keys[row] = key;
  uncertified[atomic_inc(status + UNCERTIFIED)] = row;
}

// A thread takes one group of each of a row's tiles. To stay clear of a watchdog it stops after
// MOST_COMPARED candidates and sets `unfinished`. Their bits are cleared, for the next launch.
kernel WORKGROUP_OF(THREADS) void compare_candidates(
    MATRIX, global const double* divisors, global const double* widened, global int* labels,
    global double* keys, global const int* status, int k, global const int* uncertified, int first,
    global uint* candidates, int items, global int* unfinished) {
  local double bests[THREADS];
  local int nearest[THREADS];
  const int thread = get_local_id(0), group = thread % GROUPS, place = get_global_id(0) / GROUPS;
  const bool live = place < min(status[UNCERTIFIED] - first, items);
  const int row = live ? uncertified[first + place] : 0, tiles = live ? (k - 1) / TILE + 1 : 0;
  const int known = labels[row];
  global uint* words = candidates + (size_t)place * tiles * GROUPS + group;
  double best = keys[row];
  int label = known, tile = 0;
  ROLLED for (int left = MOST_COMPARED;; left--) {
    int centre = -1;
    while (centre < 0 && tile < tiles) {
      const uint word = words[tile * GROUPS];
      if (!word) {
        tile++;
      } else if (!left) {
        *unfinished = 1;
        break;
      } else {
        words[tile * GROUPS] = word & (word - 1);
        centre = tile * TILE + group * GROUP + 31 - clz(word & -word);
        if (centre == known || centre >= k) centre = -1;
      }
    }
    if (centre < 0) break;
    const double key = KEY_OF(row, centre);
    if (key < best || (key == best && centre < label)) best = key, label = centre;
  }
  bests[thread] = best;
  nearest[thread] = label;
  barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
  if (!live || group) return;
  for (int i = thread + 1; i < thread + GROUPS; i++) {
    if (bests[i] < best || (bests[i] == best && nearest[i] < label)) {
      best = bests[i], label = nearest[i];
    }
  }
  keys[row] = best;
  labels[row] = label;
}
