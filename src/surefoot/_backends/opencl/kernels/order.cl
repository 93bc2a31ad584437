// Orders rows by length, closely enough for tiles: a counting sort between sampled splitters.

// `keys` are the leading bits of each row's squared length, and `highest` the greatest of them.
kernel WORKGROUP_OF(TILE) void compute_norms(global const uchar* matrix, int type, int dims,
                                             int count, int measure, global const double8* centre,
                                             global uint* keys, global uint* highest) {
  local uint highest_here;
  const int row = get_global_id(0);
  if (get_local_id(0) == 0) highest_here = 0;
  barrier(CLK_LOCAL_MEM_FENCE);
  if (row < count) {
    const Normalized v = normalized(vector_at(matrix, type, dims, row), centre, 1);
    atomic_max(&highest_here, keys[row] = as_ulong(extent_of(v).x) << 1 >> 33);
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  if (get_local_id(0) == 0) atomic_max(highest, highest_here);
}

// Replaces each key by its bucket, and gives the row a place in that bucket.
kernel WORKGROUP_OF(TILE) void count_buckets(global uint* keys, int count,
                                             global const uint* splitters, int splitter_count,
                                             global int* sizes, global int* places) {
  const int row = get_global_id(0);
  if (row >= count) return;
  const uint key = keys[row];
  int low = 0, high = splitter_count;
  ROLLED while (low < high) {
    const int middle = (low + high) / 2;
    if (splitters[middle] <= key) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  keys[row] = low;
  places[row] = atomic_inc(sizes + low);
}

kernel WORKGROUP_OF(TILE) void fill_order(global const uint* buckets, int count,
                                          global const int* starts, global const int* places,
                                          global int* order) {
  const int row = get_global_id(0);
  if (row < count) order[starts[buckets[row]] + places[row]] = row;
}
