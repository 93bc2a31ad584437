// Top-k selection from runs to groups to rows, with a workgroup for each query. It follows
// codes.cl.
//
// At each level the threshold rises to the k-th best lower bound, and only entries whose upper
// bound reaches it go on. So the work follows the number of near ties, whatever the rows' order.

#define BOTH_FENCES (CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#define FINE_BINS 256
#define COARSE_BINS 16

// A group or a row, with its bounds `ordered`.
typedef struct {
  uint entry, upper, lower;
} Candidate;

// Takes bins from the top until `wanted` keys are reached, and returns the last one taken.
INLINE int bin_reaching(local const uint* bins, int* wanted) {
  int bin = COARSE_BINS - 1, sum = 0, above = 0;
  UNROLL for (int i = COARSE_BINS - 1; i > 0; i--) {
    sum += bins[i];
    bin -= sum < *wanted;
    above = sum < *wanted ? sum : above;
  }
  *wanted -= above;
  return bin;
}

// The k-th highest of `count` keys that lie `stride` apart, by radix selection; 0 if there is none.
INLINE uint kth_highest(global const uint* keys, int stride, int count, int k, local uint* bins) {
  uint found = 0;
  const int last_shift = k > 0 && count >= k ? 0 : 32;
  ROLLED for (int shift = 24; shift >= last_shift; shift -= 8) {
    ROLLED for (int i = get_local_id(0); i < FINE_BINS + COARSE_BINS; i += THREADS) bins[i] = 0;
    barrier(CLK_LOCAL_MEM_FENCE);
    ROLLED for (int i = get_local_id(0); i < count; i += THREADS) {
      const uint digit = (keys[i * stride] ^ found) >> shift;
      if (digit < FINE_BINS) {
        atomic_inc(bins + digit);
        atomic_inc(bins + FINE_BINS + digit / COARSE_BINS);
      }
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    const int coarse = COARSE_BINS * bin_reaching(bins + FINE_BINS, &k);
    found |= (uint)(coarse + bin_reaching(bins + coarse, &k)) << shift;
    barrier(CLK_LOCAL_MEM_FENCE);
  }
  return found;
}

// The threshold that `kth_highest` of these lower bounds gives, less the `slack`.
INLINE uint raised(uint threshold, float slack, global const uint* lowers, int stride, int count,
                   int k, local uint* bins) {
  const uint kth = kth_highest(lowers, stride, count, k, bins);
  return kth ? max(threshold, ordered(unordered(kth) - slack)) : threshold;
}

// `count` goes on rising once the list is full.
INLINE void append(global Candidate* list, int size, local int* count, uint threshold, int entry,
                   float upper, float gap) {
  if (ordered(upper) < threshold) return;
  const int slot = atomic_inc(count);
  const Candidate candidate = {entry, ordered(upper), ordered(upper - gap)};
  if (slot < size) list[slot] = candidate;
}

// Leaves each query's rows and upper bounds in `entries` and `upper_bounds`, both
// [query][list_size] like `candidates`. `lower_bounds` and `slacks` may be null. See `Request` and
// `Shortlist`.
kernel WORKGROUP_OF(THREADS) void select_rows(
    global const uint* restrict query_codes, global const float4* restrict query_factors,
    global const uint* restrict row_codes, global const Factors* restrict row_factors,
    global const float* restrict biases, global const uint* restrict allowed,
    global const Maximum* restrict maxima, global const uint2* restrict run_bounds, int queries,
    int tile_count, int runs, int chunks, int shift, float error_weight,
    global const int* restrict order, global const float* restrict lower_bounds,
    global const float* restrict slacks, global Candidate* candidates, global int* entries,
    global float* upper_bounds, global int* counts, global float* thresholds, int k, int capacity,
    int list_size FILTER_PARAMETERS LIST_PARAMETERS) {
  local uint bins[FINE_BINS + COARSE_BINS];
  local int listed_runs, listed_groups, kept_groups, listed_rows, kept_rows;
  const int me = get_global_id(0) / THREADS, thread = get_local_id(0);
  const float4 query = query_factors[me];
  const float slack = slacks ? slacks[me] : 0;
  const Entries tiles = ENTRIES_OF(me);
  query_codes += code_offset(me, chunks);
  run_bounds += (size_t)me * runs;
  candidates += (size_t)me * list_size;
  entries += (size_t)me * list_size;
  upper_bounds += (size_t)me * list_size;
  if (thread == 0) listed_runs = listed_groups = kept_groups = listed_rows = kept_rows = 0;
  barrier(CLK_LOCAL_MEM_FENCE);

  uint threshold = ordered(fmax(lower_bounds ? lower_bounds[me] : -INFINITY, -2 * HUGE_BOUND));
  threshold = raised(threshold, slack, (global const uint*)run_bounds + 1, 2, runs, k, bins);
  ROLLED for (int run = thread; run < runs; run += THREADS) {
    if (run_bounds[run].x < threshold) continue;
    const int slot = atomic_inc(&listed_runs);
    if (slot < list_size) entries[slot] = run;
  }
  barrier(BOTH_FENCES);

  const int run_tiles = (tiles.count - 1) / runs + 1;
  const int opened = listed_runs > list_size ? 0 : listed_runs * run_tiles;
  ROLLED for (int i = thread; i < opened; i += THREADS) {
    const int entry = entries[i / run_tiles] + i % run_tiles * runs;
    if (entry >= tiles.count) continue;
    const int tile = TILE_OF(tiles, entry);
    const Maxima stored = ((global const Maxima*)maxima)[MAXIMA_OF(tiles, entry)];
    const Maximum best[GROUPS] = {stored.x, stored.y, stored.z, stored.w};
    EACH(j, GROUPS) {
      const Factors factors = row_factors[2 * tile + j / (HALF_TILE / GROUP)];
      const float error = error_of(query, factors);
#if INTEGER
      const float gain = query.x * factors.step * (1 << shift);
      const float sum = best[j] * gain + (error + factors.max_bias);
      const float upper = best[j] == SHRT_MIN ? -INFINITY : sum;
      // The maximum was rounded up by less than one unit.
      const float gap = error_weight * error + factors.group_slack + gain;
#else
      const float upper = best[j], gap = error_weight * error + factors.slack;
#endif
      append(candidates, list_size, &listed_groups, threshold, tile * GROUPS + j, upper, gap);
    }
  }
  barrier(BOTH_FENCES);

  const int groups = listed_groups > list_size ? 0 : listed_groups;
  threshold = raised(threshold, slack, &candidates->lower, 3, groups, k, bins);
  ROLLED for (int i = thread; i < groups; i += THREADS) {
    if (candidates[i].upper >= threshold) entries[atomic_inc(&kept_groups)] = candidates[i].entry;
  }
  barrier(BOTH_FENCES);

  ROLLED for (int i = thread; i < kept_groups * GROUP; i += THREADS) {
    const int group = entries[i / GROUP], position = group * GROUP + i % GROUP;
    if (!PASSES(labels[position], named[me])) continue;
    global const uint4* row = (global const uint4*)(row_codes + code_offset(position, chunks));
    Sum sum = 0;
    ROLLED for (int chunk = 0; chunk < chunks; chunk++) {
      EACH(j, CHUNK_WORDS / 4) {
        const int at = chunk * (TILE * CHUNK_WORDS / 4) + j;
        sum = add_words(((global const uint4*)query_codes)[at], row[at], sum);
      }
    }
    const Factors factors = row_factors[position / HALF_TILE];
    const float error = error_of(query, factors);
    const float upper = sum * (query.x * factors.step) + (error + biases[position]);
    if (allowed[group] >> (i % GROUP) & 1) {
      const float gap = error_weight * error + factors.slack;
      append(candidates, list_size, &listed_rows, threshold, position, upper, gap);
    }
  }
  barrier(BOTH_FENCES);

  const int rows = listed_rows > list_size ? 0 : listed_rows;
  threshold = raised(threshold, slack, &candidates->lower, 3, rows, k, bins);
  ROLLED for (int i = thread; i < rows; i += THREADS) {
    if (candidates[i].upper < threshold) continue;
    const int slot = atomic_inc(&kept_rows);
    entries[slot] = order[candidates[i].entry];
    upper_bounds[slot] = unordered(candidates[i].upper);
  }
  barrier(CLK_LOCAL_MEM_FENCE);

  if (thread == 0) {
    const int longest = max(listed_runs, max(listed_groups, listed_rows));
    const bool overflowed = longest > list_size || kept_rows > capacity;
    // No row scores this low, so every one that passes is listed.
    if (FILTERED && threshold < ordered(-HUGE_BOUND / 2)) threshold = ordered(-INFINITY);
    counts[me] = overflowed ? 0 : kept_rows;
    thresholds[me] = overflowed ? INFINITY : unordered(threshold);
  }
}

#if FILTERED
kernel WORKGROUP_OF(THREADS) void pack_labels(global const int* stored, global const int* order,
                                              global int* labels, int count, int padded) {
  const int position = get_global_id(0);
  if (position < padded) labels[position] = position < count ? stored[order[position]] : 0;
}
#endif

// A mask in the packed order, from one with a bit for each stored row. Null allows every row.
kernel WORKGROUP_OF(THREADS) void pack_filter(global const uchar* stored, global const int* order,
                                              global uint* allowed, int count, int groups) {
  const int group = get_global_id(0);
  if (group >= groups) return;
  uint mask = 0;
  ROLLED for (int i = 0; i < GROUP && group * GROUP + i < count; i++) {
    const int row = stored ? order[group * GROUP + i] : 0;
    mask |= (uint)(!stored || (stored[row / 8] >> (row % 8) & 1)) << i;
  }
  allowed[group] = mask;
}
