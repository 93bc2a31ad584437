// The cell bound, as `CellTable` in _protocols/card_pruning.py gives it. It follows formula.cl.
//
// A thread takes one vector through eight cells at a time.

// For a product, `squares` gets the vector's squared length.
INLINE double8 keys_to(Vector v, double divisor, global const double8* centres, int eights,
                       int measure, double* squares) {
  double8 keys = 0;
  *squares = 0;
  ROLLED for (int first = 0; first < v.dims; first += 8) {
    double values[8];
    vstore8(load_widened(v, first, divisor), 0, values);
    EACH(i, 8) {
      if (first + i >= v.dims) break;
      const double8 centre = centres[(size_t)(first + i) * eights], gap = values[i] - centre;
      if (measure == PRODUCT) {
        keys = fma(-values[i], centre, keys);
        *squares = fma(values[i], values[i], *squares);
      } else if (measure == MANHATTAN) {
        keys += fabs(gap);
      } else if (measure == CHEBYSHEV) {
        keys = fmax(keys, fabs(gap));
      } else {
        keys = fma(gap, gap, keys);
      }
    }
  }
  return keys;
}

// `out` is [2][count]: each vector's least key, and the first centre that has it.
kernel WORKGROUP_OF(BLOCK_QUERIES) void nearest_centres(global const uchar* matrix, int type,
                                                        int dims, int count, int measure,
                                                        global const double8* centres, int eights,
                                                        global double* out) {
  const int me = get_global_id(0);
  if (me >= count) return;
  const Vector v = vector_at(matrix, type, dims, me);
  const double divisor = divisor_of(v);
  double least = INFINITY, squares, keys[8];
  int home = 0;
  ROLLED for (int at = 0; at < eights; at++) {
    vstore8(keys_to(v, divisor, centres + at, eights, measure, &squares), 0, keys);
    EACH(i, 8) {
      home = keys[i] < least ? 8 * at + i : home;
      least = keys[i] < least ? keys[i] : least;
    }
  }
  out[me] = least;
  out[(size_t)count + me] = home;
}

// A thread takes a whole block of `positions` through eight cells. `out` is [block][cell].
kernel WORKGROUP_OF(BLOCK_QUERIES) void least_leads(global const uchar* matrix, int type, int dims,
                                                    int count, int measure,
                                                    global const double8* centres, int eights,
                                                    global const int* positions, int blocks,
                                                    global const double* own, global double8* out) {
  const int me = get_global_id(0), block = me / eights;
  if (block >= blocks) return;
  double8 least = INFINITY;
  ROLLED for (int i = 0; i < BLOCK_QUERIES; i++) {
    const int row = positions[block * BLOCK_QUERIES + i];
    const Vector v = vector_at(matrix, type, dims, row);
    double squares;
    const double8 keys =
        keys_to(v, divisor_of(v), centres + me % eights, eights, measure, &squares);
    least = fmin(least, keys * (1 - CELL_MARGIN) - CELL_TINY - own[row]);
  }
  out[me] = least;
}

// `reached` is [block][eights], with a bit for each cell. The table has leads for so many `homes`.
kernel WORKGROUP_OF(BLOCK_QUERIES) void reach_cells(global const uchar* matrix, int type, int dims,
                                                    int count, int measure,
                                                    global const double8* table, int eights,
                                                    int homes, global const double* asked,
                                                    global double* beyond, global uchar* reached) {
  local uint flags[MOST_CELLS / 8];
  const int thread = get_local_id(0), me = min((int)get_global_id(0), count - 1);
  if (thread < MOST_CELLS / 8) flags[thread] = 0;
  barrier(CLK_LOCAL_MEM_FENCE);
  const Vector v = vector_at(matrix, type, dims, me);
  const double divisor = divisor_of(v), own = asked[me], wanted = asked[2 * count + me];
  global const double8* radii = table + (size_t)dims * eights;
  global const double8* leads = radii + (1 + (int)asked[count + me]) * eights;
  double unreached = INFINITY;
  ROLLED for (int at = 0; at < eights; at++) {
    double squares, bounds[8];
    double8 least = keys_to(v, divisor, table + at, eights, measure, &squares);
    if (measure == PRODUCT) {
      least -= sqrt(squares) * radii[at];
    } else {
      const double8 key = fmax(least * (1 - CELL_MARGIN) - CELL_TINY, 0);
      const double8 plane = (key - own + leads[at]) * leads[homes * eights + at];
      least = fmax(fmax((measure <= CHORD ? sqrt(key) : key) - radii[at], plane), 0);
      least *= (measure <= CHORD ? least : 1) * (1 - CELL_MARGIN);
    }
    vstore8(least - CELL_TINY, 0, bounds);
    uint near = 0;
    EACH(i, 8) near |= (uint) !(bounds[i] > wanted) << i;
    if (near) atomic_or(flags + at, near);
    barrier(CLK_LOCAL_MEM_FENCE);
    EACH(i, 8) unreached = flags[at] >> i & 1 ? unreached : fmin(unreached, bounds[i]);
  }
  beyond[me] = unreached;
  if (thread < eights) reached[get_global_id(0) / BLOCK_QUERIES * eights + thread] = flags[thread];
}
