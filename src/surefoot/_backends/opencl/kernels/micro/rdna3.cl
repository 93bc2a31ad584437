// AMD's gfx11: WMMA 16x16x16 in waves of 32, with the rows as A.
//
// Lane 16h + l holds all of query l and of row l, and that query's sums with rows h, h + 2, ...

#ifndef __GFX11__
#error "the compiler's target is not gfx11"
#endif

#define LANE_QUERIES 1
#define LANE_ROWS 8

typedef struct {
  int4 steps[4];
} Chunk;
typedef Chunk Queries;
typedef Chunk Rows;

INLINE int query_of(int lane) { return lane % 16; }

INLINE int sharer_of(int lane) { return lane / 16; }

INLINE Queries load_queries(global const uint* codes, int lane) {
  return ((global const Chunk*)codes)[lane % 16];
}

INLINE Rows load_rows(global const uint* codes, int lane) {
  return ((global const Chunk*)codes)[lane % 2 * (TILE / 2) + lane % 16 / 2];
}

INLINE void multiply(Queries queries, Rows rows, int* sums) {
  int8 c = vload8(0, sums);
  EACH(step, 4) {
    const int4 a = rows.steps[step], b = queries.steps[step];
    c = __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32(true, a, true, b, c, false);
  }
  vstore8(c, 0, sums);
}
