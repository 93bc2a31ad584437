// The formula on the lists of _backends/sparse.py. It follows formula.cl.

typedef struct {
  int column, unused;
  double value;
} Unit;

INLINE double sparse_key(global const int* queries, int me, global const int* rows, int row,
                         int measure) {
  global const int *mine = queries + 8 * me, *theirs = rows + 8 * row;
  const Unit none = {INT_MAX, 0, 0};
  double8 partial = 0;
  ROLLED for (int list = 0; list < 8; list++) {
    const int i_end = mine[list + 1], j_end = theirs[list + 1];
    double sum = 0;
    ROLLED for (int i = mine[list], j = theirs[list]; i < i_end || j < j_end;) {
      const Unit a = i < i_end ? ((global const Unit*)queries)[i] : none;
      const Unit b = j < j_end ? ((global const Unit*)rows)[j] : none;
      const bool in_query = a.column <= b.column, in_row = b.column <= a.column;
      const double q = in_query ? a.value : 0, x = in_row ? b.value : 0;
      ADD_TERMS(sum, q, x, measure);
      i += in_query;
      j += in_row;
    }
    partial = (double8)(partial.s1234, partial.s567, sum);
  }
  return key_of(partial, mine[0] == mine[8] || theirs[0] == theirs[8], measure);
}
