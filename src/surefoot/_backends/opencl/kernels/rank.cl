// Applies the formula to lists of rows, and sorts them by (key, id). It follows formula.cl.
//
// A workgroup sorts one *piece* of PIECE rows by counting. Pairs of sorted pieces are then merged
// until one is left, and nothing past the k-th place is kept. Sorted pieces are
// [2][query][piece][width]: the keys' bits, and then the ids. They are padded with (infinity, -1).

#define PADDING_KEY 0x7FF0000000000000L

// An integer in the same order as the key with these bits. It is its own inverse.
INLINE long ordered_key(long bits) { return bits ^ ((bits >> 63) & LONG_MAX); }

// Ids are compared unsigned, which puts the padding last.
INLINE bool precedes(long key, ulong id, long other_key, ulong other_id) {
  return (key < other_key) | ((key == other_key) & (id < other_id));
}

// The grid is [piece][query]. Query q's list is `counts[q]` rows, from `listed + starts[q]` on,
// or with null `starts` from `listed + q * stride` on.
// With null `counts` it is `stride` rows, the same for every query: those of `listed` from
// `first_row` on, or if that is null too, the stored rows from `first_row` on. Null `ids` count up
// from `first_id`. With SPARSE, `matrix` and `widened` are the lists that sparse.cl reads.
//
// `summary` is [query][piece][2]: how many keys are up to `limit`, and the least
// gain * key + upper bound. With `terms`, the array [5][query] follows it: the three terms, the
// threshold and the count. It lies `summary_start` words into `tail`, which may be `sorted`, so
// that one download serves the host.
kernel WORKGROUP_OF(THREADS) void sort_pieces(
    global const uchar* matrix, int type, int dims, int measure, global const long* ids,
    long first_id, global const double8* widened, int queries, int pieces, int width, double limit,
    global long* sorted, global double* tail, long summary_start, global const int* listed,
    int stride, int first_row, global const int* starts, global const int* counts,
    global const float* upper_bounds, global const float* thresholds, global const double* terms) {
  local long keys[PIECE], piece_ids[PIECE];
  local double implied[THREADS];
  local int within;
  // Workgroups that run together share their rows, through the cache.
  const int thread = get_local_id(0), workgroup = get_global_id(0) / THREADS;
  const int me = workgroup % queries, piece = workgroup / queries;
  const int count = counts ? counts[me] : stride, here = clamp(count - piece * PIECE, 0, PIECE);
  if (thread == 0) within = 0;
  barrier(CLK_LOCAL_MEM_FENCE);

  const size_t start = starts ? starts[me] : counts ? (size_t)me * stride : first_row;
  double lowest = INFINITY;
  ROLLED for (int i = thread; i < here; i += THREADS) {
    const size_t at = start + piece * PIECE + i;
    const int row = listed ? listed[at] : at;
    piece_ids[i] = ids ? ids[row] : first_id + row;
#if SPARSE
    const double key =
        sparse_key((global const int*)widened, me, (global const int*)matrix, row, measure);
#else
    global const double8* query = widened + (size_t)me * ((dims + 7) / 8);
    const double key = exact_key(query, vector_at(matrix, type, dims, row), measure);
#endif
    keys[i] = ordered_key(as_long(key));
    if (key <= limit) atomic_inc(&within);
    if (terms) {
      const double offset = terms[queries + me] * key + upper_bounds[at];
      lowest = isnan(offset) ? -INFINITY : fmin(lowest, offset);  // a NaN must show as a fault
    }
  }
  implied[thread] = lowest;
  barrier(CLK_LOCAL_MEM_FENCE);

  const size_t own = (size_t)me * pieces + piece, all = (size_t)queries * pieces;
  ROLLED for (int i = thread; i < max(here, width); i += THREADS) {
    const long key = i < here ? keys[i] : PADDING_KEY, id = i < here ? piece_ids[i] : -1;
    int rank = i < here ? 0 : i;
    for (int j = 0; j < (i < here ? here : 0); j++)
      rank += precedes(keys[j], piece_ids[j], key, id);
    if (rank < width) {
      sorted[own * width + rank] = ordered_key(key);
      sorted[(all + own) * width + rank] = id;
    }
  }

  if (thread == THREADS - 1) {
    global double* summary = tail + summary_start;
    ROLLED for (int i = 0; i < min(here, THREADS); i++) lowest = fmin(lowest, implied[i]);
    summary[2 * own] = within;
    summary[2 * own + 1] = lowest;
    if (terms && piece == 0) {
      global double* heads = summary + 2 * all + me;
      for (int i = 0; i < 3; i++) heads[i * queries] = terms[i * queries + me];
      heads[3 * queries] = thresholds[me];
      heads[4 * queries] = count;
    }
  }
}

// A thread places one entry of a pair of pieces. An odd last piece is paired with padding.
kernel WORKGROUP_OF(THREADS) void merge_pieces(global const long* sorted, int queries, int pieces,
                                               int width, global long* merged, int merged_width) {
  const int pairs = (pieces + 1) / 2;
  const size_t pair = get_global_id(0) / (2 * width), all_pairs = (size_t)queries * pairs;
  if (pair >= all_pairs) return;
  const int within_pair = get_global_id(0) - pair * (2 * width), me = pair / pairs;
  const int second = within_pair >= width, place = within_pair - second * width;
  const int piece = (pair - (size_t)me * pairs) * 2 + second;
  global const long* keys = sorted + (size_t)me * pieces * width;
  global const long* ids = keys + (size_t)queries * pieces * width;

  long bits = PADDING_KEY, id = -1;
  if (piece < pieces) {
    bits = keys[piece * width + place];
    id = ids[piece * width + place];
  }
  // Counts the other piece's entries that come first. Of equal ones, the first piece's do.
  const int other = (piece ^ 1) * width;
  int low = 0, high = (piece ^ 1) < pieces ? width : 0;
  while (low < high) {
    const int middle = (low + high) / 2;
    const long key = ordered_key(bits), their_key = ordered_key(keys[other + middle]);
    const long their_id = ids[other + middle];
    if (second ? !precedes(key, id, their_key, their_id) : precedes(their_key, their_id, key, id)) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  if (place + low < merged_width) {
    merged[pair * merged_width + place + low] = bits;
    merged[(all_pairs + pair) * merged_width + place + low] = id;
  }
}

// Joins the first `ends[q + 1] - ends[q]` entries of each query's sorted list, as [2][total].
kernel WORKGROUP_OF(THREADS) void join_lists(global const long* sorted, int queries, int width,
                                             global const long* ends, global long* joined) {
  const size_t at = get_global_id(0), me = at / width;
  if (me >= queries) return;
  const long target = ends[me] + (at - me * width);
  if (target >= ends[me + 1]) return;
  joined[target] = sorted[at];
  joined[ends[queries] + target] = sorted[(size_t)queries * width + at];
}
