// AMD's gfx12: WMMA 16x16x16 in waves of 32, with the rows as A.
//
// Lane 16h + l holds half of query l and of row l, and that query's sums with rows 8h to 8h + 7.

#ifndef __GFX12__
#error "the compiler's target is not gfx12"
#endif

#define LANE_QUERIES 1
#define LANE_ROWS 8

typedef int8 Queries;
typedef int8 Rows;

INLINE int query_of(int lane) { return lane % 16; }

INLINE int sharer_of(int lane) { return lane / 16; }

INLINE Queries load_queries(global const uint* codes, int lane) {
  return ((global const int8*)codes)[lane % 16 * 2 + lane / 16];
}

INLINE Rows load_rows(global const uint* codes, int lane) {
  const int row = lane % 16 / 8 * (TILE / 2) + lane % 8;
  return ((global const int8*)codes)[row * 2 + lane / 16];
}

INLINE void multiply(Queries queries, Rows rows, int* sums) {
  const int2 a[] = {rows.s01, rows.s23, rows.s45, rows.s67};
  const int2 b[] = {queries.s01, queries.s23, queries.s45, queries.s67};
  int8 c = vload8(0, sums);
  EACH(step, 4) {
    c = __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32_gfx12(true, a[step], true, b[step], c, false);
  }
  vstore8(c, 0, sums);
}
