// No matrix instruction: a lane takes one query and one row. It serves float32 too.

#define LANE_QUERIES 1
#define LANE_ROWS 1

typedef struct {
  uint4 words[CHUNK_WORDS / 4];
} Chunk;
typedef Chunk Queries;
typedef Chunk Rows;

INLINE int query_of(int lane) { return lane / 4; }

INLINE int sharer_of(int lane) { return lane % 4; }

INLINE Queries load_queries(global const uint* codes, int lane) {
  return ((global const Chunk*)codes)[lane / 4];
}

INLINE Rows load_rows(global const uint* codes, int lane) {
  return ((global const Chunk*)codes)[lane % 4 * GROUP];
}

INLINE void multiply(Queries queries, Rows rows, Sum* sums) {
  EACH(i, CHUNK_WORDS / 4) {
    *sums = add_words(queries.words[i], rows.words[i], *sums);
  }
}
