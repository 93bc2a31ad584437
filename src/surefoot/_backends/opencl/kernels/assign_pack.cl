// Packs k-means' rows or centres, each with a step of its own. It follows pack.cl.

kernel WORKGROUP_OF(TILE) void pack_vectors(global const uchar* matrix, int type, int dims,
                                            int count, global const double8* centre, double scale,
                                            double grid, int integer, int chunks,
                                            global uint* codes, global float4* factors,
                                            global double* offsets) {
  const int own = get_global_id(0);
  const bool live = own < count;
  Normalized v = normalized(vector_at(matrix, type, live ? dims : 0, own), centre, live * scale);
  double2 extent = extent_of(v);
  const bool near = extent.x <= FARTHEST * FARTHEST;
  if (live) offsets[own] = near ? extent.x / 2 : NAN;
  if (!near) {
    extent = 0;
    v.vector.dims = 0;
  }
  // Float32 codes get a step too, as a centre's step is its size. It is a power of two.
  float step = step_for(extent.y, grid, true);
  if (!integer) step = as_float(as_int(step) >> 23 << 23);
  v.scale *= integer ? 1 : 1.0 / step;
  const double lost = encode(v, integer ? step : 1, SQUARED, 0, integer, codes, own, chunks);
  const double residual = sqrt(lost) * (integer ? 1 : step);
  factors[own] = (float4)(step, rounded_up(sqrt(extent.x) + residual), rounded_up(residual), 0);
}
