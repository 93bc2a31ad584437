// The walk of gpu_common/tree.py. gpu_common/float32_tree.py gives the buffers' layouts.
//
// A leaf is [DIMS + 1][LEAF], and a node is [2 DIMS + 1][FANOUT]. The last column holds the rows'
// labels, or the least under each child, and those break ties. With FLOAT64 a label is an id, keys
// are the formula's, and the lists are answers. Without, a label is a stored row's number.

#pragma OPENCL FP_CONTRACT OFF
#if FLOAT64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
typedef double Real;
typedef ulong Label;
#else
typedef float Real;
typedef uint Label;
#endif

#define NO_LABEL (~(Label)0)
#define ALL_CHILDREN ((1 << FANOUT) - 1)

typedef struct {
  Real key;
  Label label;
} Entry;

typedef struct {
  Real values[DIMS];
  bool zero, inside;
  int named;
  global const int* tags;
} Query;

INLINE bool before(Entry a, Entry b) {
  return a.key < b.key || (a.key == b.key && a.label < b.label);
}

INLINE bool passes(const Query* query, long at) {
  if (!query->tags) return true;
  const int tag = query->tags[at];
  return tag == MIXED || (tag != NO_ROWS && (tag == query->named) == query->inside);
}

// Each of the formula's partial sums is one term, and adding its zeros changes no key.
INLINE Real key_of(const Query* query, const Real* point) {
  Real terms[DIMS];
  EACH(dim, DIMS) {
    const Real q = query->values[dim], gap = q - point[dim];
    terms[dim] = MEASURE == PRODUCT ? q * point[dim] : MEASURE < PRODUCT ? gap * gap : fabs(gap);
  }
  EACH(level, 3)
    EACH(dim, DIMS) {
      const int other = dim + (1 << level);
      if (dim % (2 << level) || other >= DIMS) continue;
      terms[dim] = MEASURE == CHEBYSHEV ? max(terms[dim], terms[other]) : terms[dim] + terms[other];
    }
  if (MEASURE == CHORD && query->zero) return ZERO_VECTOR_KEY;
  return MEASURE == PRODUCT ? 0 - terms[0] : terms[0];
}

INLINE Real row_key(const Query* query, global const Real* row) {
  Real point[DIMS];
  bool zero = MEASURE == CHORD;
  EACH(dim, DIMS) point[dim] = row[dim * LEAF], zero &= point[dim] == 0;
  return zero ? ZERO_VECTOR_KEY : key_of(query, point);
}

INLINE Real box_key(const Query* query, global const Real* box) {
  Real point[DIMS];
  EACH(dim, DIMS) {
    const Real q = query->values[dim], low = box[dim * FANOUT], high = box[(DIMS + dim) * FANOUT];
    point[dim] = MEASURE == PRODUCT ? (q < 0 ? low : high) : q < low ? low : q > high ? high : q;
  }
  return key_of(query, point);
}

// Those of all the nodes on this level.
INLINE int children(int rows, int level) { return ((rows - 1) / LEAF >> FANOUT_BITS * level) + 1; }

// Leaves open the children that may hold a row before `worst`, but for the nearest. Returns that
// one, or -1.
INLINE int next_child(const Query* query, global const Real* node, long first_tag, Entry worst,
                      int* open) {
  int next = -1, reached = 0;
  Entry nearest = worst;
  ROLLED for (int child = 0; child < FANOUT; child++) {
    if (!(*open >> child & 1)) continue;
    const Entry bound = {box_key(query, node + child),
                         ((global const Label*)node)[2 * DIMS * FANOUT + child]};
    if (!before(bound, worst) || !passes(query, first_tag + child)) continue;
    reached |= 1 << child;
    if (before(bound, nearest)) nearest = bound, next = child;
  }
  *open = next < 0 ? 0 : reached ^ 1 << next;
  return next;
}

kernel WORKGROUP_OF(THREADS) void walk(global const Real* leaves, global const Real* nodes,
                                       global const int* tags, int rows, int top, int root,
                                       global const Real* points, global const int* asks, int count,
                                       int listing, int inside, int most_steps, uint nonce,
                                       global uint* words, global Real* keys, global Label* ids) {
  if (get_global_id(0) >= count) return;
  const int index = asks[3 * count + get_global_id(0)];
  Query query;
  query.zero = true, query.inside = inside, query.named = asks[index], query.tags = tags;
  EACH(dim, DIMS) {
    query.values[dim] = points[dim * count + index];
    query.zero &= query.values[dim] == 0;
  }
  const int start = asks[count + index], wanted = asks[2 * count + index];
  const long first_child = (long)children(rows, 0) * LEAF;
#if !FLOAT64
  ids = words + HEADS * count;
#endif

  Entry list[LIST], last = {-INFINITY, 0};
  int open[LEVELS], found = 0, steps = 0, read = 0;
  uint sum = 0;
  for (bool passing = !listing || wanted; passing;) {
    const int size = min(wanted - found, LIST);
    int filled = 0, level = top, first = root, node = 0;
    Entry worst = {points[DIMS * count + index], NO_LABEL};
    open[level] = ALL_CHILDREN;
    while (level <= top && steps <= most_steps) {
      // All threads find their next leaf before any reads one, so that they diverge little.
      int leaf = -1;
      for (; leaf < 0 && level <= top && steps <= most_steps; steps++) {
        const long at = first + node;
        int real = open[level] & ((1 << min(children(rows, level) - node * FANOUT, FANOUT)) - 1);
        const int child = next_child(&query, nodes + at * (2 * DIMS + 1) * FANOUT,
                                     first_child + at * FANOUT, worst, &real);
        open[level] = real;
        if (child >= 0 && !level) {
          leaf = node * FANOUT + child;
        } else if (child >= 0) {
          first -= children(rows, level), node = node * FANOUT + child;
          open[--level] = ALL_CHILDREN;
        }
        while (level <= top && !open[level]) first += children(rows, ++level), node /= FANOUT;
      }
      if (leaf < 0) break;
      steps++, read++;
      global const Real* const values = leaves + (long)leaf * (DIMS + 1) * LEAF;
      uint near = 0;
      _Pragma("unroll 8") for (int i = 0; i < LEAF; i++) {
        const Real key = row_key(&query, values + i);
        near |= (uint)(key <= worst.key && key >= last.key && i < rows - leaf * LEAF) << i;
      }
      for (int i; near; near ^= 1u << i) {
        i = 31 - clz(near);
        const Entry entry = {row_key(&query, values + i),
                             ((global const Label*)values)[DIMS * LEAF + i]};
        if (!before(entry, worst) || !before(last, entry)) continue;
        if (!passes(&query, (long)leaf * LEAF + i)) continue;
        if (!listing) {
          found++;
          continue;
        }
        filled = min(filled + 1, size);
        int slot = filled - 1;
        for (; slot && before(entry, list[slot - 1]); slot--) list[slot] = list[slot - 1];
        list[slot] = entry;
        if (filled == size) worst = list[size - 1];
      }
    }
    for (int slot = 0; slot < filled; slot++, found++) {
      last = list[slot], ids[start + found] = last.label;
      if (FLOAT64) keys[start + found] = last.key;
      if (!FLOAT64) sum += last.label;
    }
    passing = filled == LIST && found < wanted && steps <= most_steps;
  }

  for (int slot = found; slot < wanted; slot++) {
    ids[start + slot] = FLOAT64 ? NO_LABEL : 0;
    if (FLOAT64) keys[start + slot] = INFINITY;
  }
  const uint settled = steps <= most_steps, key = as_uint((float)last.key);
  const uint heads[] = {settled * found, settled * max(steps, 1), settled * read, key};
  EACH(head, HEADS - 1) words[head * count + index] = heads[head], sum += heads[head];
  words[(HEADS - 1) * count + index] = nonce - sum;
}
