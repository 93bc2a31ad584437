// Copies the first `size` bytes of the rows at these positions, a byte to a thread.
kernel WORKGROUP_OF(THREADS) void gather_rows(global const uchar* matrix, int stride, int size,
                                              global const int* positions, int count,
                                              global uchar* out) {
  const size_t at = get_global_id(0), row = at / size;
  if (row < count) out[at] = matrix[(size_t)positions[row] * stride + (at - row * size)];
}
