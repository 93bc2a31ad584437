// Intel's XMX, with eight rows as A: 16 lanes on Max and Arc B, and 8 on Arc A.
//
// Lane l holds all of query l, the l-th part of a step of each row, and that query's eight sums.

#define TEAM_ATTRIBUTE __attribute__((intel_reqd_sub_group_size(LANES)))
#define LANE get_sub_group_local_id()
#define LANE_QUERIES 1
#define LANE_ROWS 8

#if LANES == 16
typedef short Part;
typedef short8 Parts;
#else
typedef int Part;
typedef int8 Parts;
#endif

typedef int16 Queries;
typedef struct {
  Parts steps[2];
} Rows;

INLINE int query_of(int lane) { return lane; }

INLINE int sharer_of(int lane) { return 0; }

INLINE Queries load_queries(global const uint* codes, int lane) {
  return ((global const int16*)codes)[lane];
}

INLINE Rows load_rows(global const uint* codes, int lane) {
  Rows rows;
  EACH(step, 2) {
    Part parts[8];
    EACH(row, 8) {
      parts[row] = ((global const Part*)codes)[(2 * row + step) * LANES + lane];
    }
    rows.steps[step] = vload8(0, parts);
  }
  return rows;
}

INLINE void multiply(Queries queries, Rows rows, int* sums) {
  int8 c = vload8(0, sums);
  EACH(step, 2) {
    c = intel_sub_group_i8_i8_matrix_mad_k32(rows.steps[step], step ? queries.hi : queries.lo, c);
  }
  vstore8(c, 0, sums);
}
