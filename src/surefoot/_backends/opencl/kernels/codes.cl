// How packed rows and queries lie in memory, and the bounds of _protocols/bounds.py.
//
// Codes are [tile][chunk][TILE][CHUNK_WORDS], for queries as for rows. A word is four int8 codes if
// INTEGER is set, and otherwise one float32. A *group* is GROUP consecutive rows of a tile.

#define GROUPS (TILE / GROUP)
#define CHUNK_WORDS (INTEGER ? INT8_CHUNK_WORDS : FLOAT32_CHUNK_WORDS)

#if INTEGER
typedef int Sum;
// A group's highest sum, shifted right and rounded up. SHRT_MIN if none of its rows is allowed.
typedef short Maximum;
typedef short4 Maxima;
#else
typedef float Sum;
// A group's highest upper bound.
typedef float Maximum;
typedef float4 Maxima;
#endif

// A query's factors are (step, length, residual, unused).
INLINE float error_of(float4 query, Factors rows) {
  return query.y * rows.residual + query.z * rows.length;
}

#if FILTERED
// A kernel's last parameters: a `Filter` of _protocols/search.py, with its groups as `labels`, in
// the packed order.
#define FILTER_PARAMETERS \
  , global const int* restrict labels, global const int* restrict named, int inside
#define PASSES(label, own_label) (((label) == (own_label)) == (inside != 0))
#else
#define FILTER_PARAMETERS
#define PASSES(label, own_label) true
#endif

// The tiles that a query reads are `count` entries from the `first` on. The maxima of an entry lie
// `stride` queries after the last one's, and this query's are the `slot`-th of them.
typedef struct {
  int first, count, stride, slot;
} Entries;

#if LISTED
// After those of the filter: the `TileLists` of _protocols/search.py.
#define LIST_PARAMETERS , global const int* restrict list_starts, global const int* restrict listed
#define TILE_OF(entries, i) listed[entries.first + (i)]
#define ENTRIES_OF(query) listed_entries(list_starts + (query) / LISTED_QUERIES, query, queries)

INLINE Entries listed_entries(global const int* start, int query, int queries) {
  const Entries entries = {start[0], start[1] - start[0], min(queries, LISTED_QUERIES),
                           query % LISTED_QUERIES};
  return entries;
}
#else
#define LIST_PARAMETERS
#define TILE_OF(entries, i) (i)
#define ENTRIES_OF(query) {0, tile_count, queries, query}
#endif
#define MAXIMA_OF(entries, i) ((size_t)(entries.first + (i)) * entries.stride + entries.slot)

// An integer in the same order as the float.
INLINE uint ordered(float value) {
  return as_uint(value) ^ (as_uint(as_int(value) >> 31) | 0x80000000u);
}

INLINE float unordered(uint key) {
  return as_float(key ^ (as_uint(as_int(~key) >> 31) | 0x80000000u));
}

// Where the first chunk of the vector at this position begins, in words.
INLINE size_t code_offset(int position, int chunks) {
  return ((size_t)(position / TILE) * chunks * TILE + position % TILE) * CHUNK_WORDS;
}

// `sum` after one more word of a query and of a row. Higher is nearer.
INLINE Sum add_word(uint query, uint row, Sum sum) {
#if INTEGER && DP4A
  asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(query), "r"(row));
  return sum;
#elif INTEGER
  char4 q = as_char4(query), x = as_char4(row);
  return sum + q.x * x.x + q.y * x.y + q.z * x.z + q.w * x.w;
#elif MEASURE == MANHATTAN
  return sum - fabs(as_float(query) - as_float(row));
#elif MEASURE == CHEBYSHEV
  return fmin(sum, -fabs(as_float(query) - as_float(row)));
#else
  return sum + as_float(query) * as_float(row);
#endif
}

INLINE Sum add_words(uint4 query, uint4 row, Sum sum) {
  sum = add_word(query.y, row.y, add_word(query.x, row.x, sum));
  return add_word(query.w, row.w, add_word(query.z, row.z, sum));
}
