// NVIDIA from sm_80 on: mma.sync m16n8k32, with the queries as A.
//
// Lane 4g + t holds a quarter of queries g and g + 8 and of row g, and their sums with rows 2t and
// 2t + 1.

#define LANE_QUERIES 2
#define LANE_ROWS 2

typedef uint8 Queries;
typedef uint4 Rows;

INLINE int query_of(int lane) { return lane / 4; }

INLINE int sharer_of(int lane) { return lane % 4; }

INLINE Queries load_queries(global const uint* codes, int lane) {
  return (uint8)(((global const uint4*)codes)[lane], ((global const uint4*)codes)[lane + 32]);
}

INLINE Rows load_rows(global const uint* codes, int lane) {
  return ((global const uint4*)codes)[lane / 8 * GROUP * 4 + lane % 8];
}

INLINE void multiply(Queries queries, Rows rows, int* sums) {
  EACH(step, 2) {
    const uint4 a = step ? queries.s2637 : queries.s0415;
    const uint2 b = step ? rows.hi : rows.lo;
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
  }
}
