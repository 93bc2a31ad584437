// AMD Instinct: MFMA in waves of 64, with the rows as A. It is 16x16x16 on gfx908 and gfx90a, and
// 16x16x32 from gfx942 on.
//
// Lane 16h + l holds a quarter of query l and of row l, and that query's sums with rows 4h to
// 4h + 3.

#define LANE_QUERIES 1
#define LANE_ROWS 4

typedef int4 Queries;
typedef int4 Rows;

INLINE int query_of(int lane) { return lane % 16; }

INLINE int sharer_of(int lane) { return lane / 16; }

INLINE Queries load_queries(global const uint* codes, int lane) {
  return ((global const int4*)codes)[lane % 16 * 4 + lane / 16];
}

INLINE Rows load_rows(global const uint* codes, int lane) {
  const int row = lane % 16 / 4 * GROUP + lane % 4;
  return ((global const int4*)codes)[row * 4 + lane / 16];
}

INLINE void multiply(Queries queries, Rows rows, int* sums) {
  int4 c = vload4(0, sums);
#if defined(__gfx942__) || defined(__gfx950__)
  const long a[] = {as_long(rows.lo), as_long(rows.hi)};
  const long b[] = {as_long(queries.lo), as_long(queries.hi)};
  EACH(step, 2) {
    c = __builtin_amdgcn_mfma_i32_16x16x32_i8(a[step], b[step], c, 0, 0, 0);
  }
#elif defined(__gfx908__) || defined(__gfx90a__)
  const int a[] = {rows.x, rows.y, rows.z, rows.w};
  const int b[] = {queries.x, queries.y, queries.z, queries.w};
  EACH(step, 4) {
    c = __builtin_amdgcn_mfma_i32_16x16x16i8(a[step], b[step], c, 0, 0, 0);
  }
#else
#error "the compiler's target has no known MFMA instruction"
#endif
  vstore4(c, 0, sums);
}
