// NVIDIA's sm_75: mma.sync m8n8k16, with the queries as A.
//
// Lane 4g + t holds a quarter of query g and of row g, and that query's sums with rows 2t and
// 2t + 1.

#define LANE_QUERIES 1
#define LANE_ROWS 2

typedef uint4 Queries;
typedef uint4 Rows;

INLINE int query_of(int lane) { return lane / 4; }

INLINE int sharer_of(int lane) { return lane % 4; }

INLINE Queries load_queries(global const uint* codes, int lane) {
  return ((global const uint4*)codes)[lane];
}

INLINE Rows load_rows(global const uint* codes, int lane) {
  return ((global const uint4*)codes)[lane / 8 * GROUP * 4 + lane % 8];
}

INLINE void multiply(Queries queries, Rows rows, int* sums) {
  const uint query_words[] = {queries.x, queries.y, queries.z, queries.w};
  const uint row_words[] = {rows.x, rows.y, rows.z, rows.w};
  EACH(step, 4) {
    const uint a = query_words[step], b = row_words[step];
    asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
        : "+r"(sums[0]), "+r"(sums[1])
        : "r"(a), "r"(b));
  }
}
