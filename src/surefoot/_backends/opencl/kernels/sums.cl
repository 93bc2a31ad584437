// k-means' exact sums and its means, as _protocols/assignment.py defines them. It follows
// assign.cl.
//
// `digits` is [copy][plane][centre][dims + 1].

#pragma OPENCL EXTENSION cl_khr_int64_base_atomics : enable

#define DIGITS global long *digits, int k, int planes, int copies, int lowest
#define DIGIT_MASK ((1L << DIGIT_BITS) - 1)

// A term is plus or minus whole * 2^unit.
typedef struct {
  bool negative;
  long whole;
  int unit;
} Term;

INLINE Term term_of(MATRIX, global const double* divisors, global const double* weights, int row,
                    int column) {
  const size_t at = (size_t)row * dims + column;
  double value = 1;
  if (column < dims) {
    value = ANY_TYPE ? load_any(matrix, type, at).s0 : ((global const float*)matrix)[at];
    if (COSINE) value /= divisors[row];
  }
  const long bits = as_long(weights ? value * weights[row] : value);
  const int field = bits >> 52 & 0x7FF;
  const Term term = {bits < 0, (bits & ((1L << 52) - 1)) | (long)(field != 0) << 52,
                     max(field, 1) - 1075};
  return term;
}

// The exponents of the lowest and the highest bit that is set in any term. SUMMED_ROWS to a
// workgroup.
kernel WORKGROUP_OF(THREADS) void find_bits(MATRIX, global const double* divisors,
                                            global const double* weights, global int* out) {
  const int first = get_global_id(0) / THREADS * SUMMED_ROWS;
  int low = INT_MAX, high = INT_MIN;
  for (int i = get_local_id(0); i < min(SUMMED_ROWS, count - first) * (dims + 1); i += THREADS) {
    const Term term = term_of(matrix, type, dims, count, divisors, weights, first + i / (dims + 1),
                              i % (dims + 1));
    if (!term.whole) continue;
    low = min(low, term.unit + 63 - (int)clz(term.whole & -term.whole));
    high = max(high, term.unit + 63 - (int)clz(term.whole));
  }
  if (low < out[0]) atomic_min(out, low);
  if (high > out[1]) atomic_max(out + 1, high);
}

kernel WORKGROUP_OF(THREADS) void set_labels(MATRIX, global const int2* pairs, int length,
                                             global int* labels) {
  if (get_global_id(0) < length) labels[pairs[get_global_id(0)].x] = pairs[get_global_id(0)].y;
}

// `summed` is each row's label in the sums, plus one. `former` gets that label, by row.
kernel WORKGROUP_OF(THREADS) void list_changes(MATRIX, global const int* labels, global int* summed,
                                               global int* changed, global int* length,
                                               global int* former) {
  const int row = get_global_id(0);
  if (row >= count || summed[row] == labels[row] + 1) return;
  former[row] = summed[row] - 1;
  summed[row] = labels[row] + 1;
  changed[atomic_inc(length)] = row;
}

// A term's 53 bits lie in at most three digits. Those that are zero are not added.
kernel WORKGROUP_OF(THREADS) void move_rows(MATRIX, global const double* divisors,
                                            global const double* weights, global const int* labels,
                                            global const int* changed, global const int* length,
                                            global const int* former, DIGITS) {
  const int workgroup = get_global_id(0) / THREADS, first = workgroup * SUMMED_ROWS;
  const long width = dims + 1, size = k * width;
  digits += workgroup % copies * planes * size;
  const int values = clamp(*length - first, 0, SUMMED_ROWS) * (dims + 1);
  for (int i = get_local_id(0); i < values; i += THREADS) {
    const int row = changed[first + i / (dims + 1)], column = i % (dims + 1);
    const Term term = term_of(matrix, type, dims, count, divisors, weights, row, column);
    // Only zeros lie below the first plane.
    const int above = max(term.unit - lowest + 2 * DIGIT_BITS, 0), shift = above % DIGIT_BITS;
    const int target = labels[row], origin = former[row];
    EACH(j, 3) {
      long digit = (j ? term.whole >> (j * DIGIT_BITS - shift) : term.whole << shift) & DIGIT_MASK;
      if (!digit) continue;
      digit = term.negative ? -digit : digit;
      global long* sums = digits + (above / DIGIT_BITS - 2 + j) * size + column;
      atom_add(sums + target * width, digit);
      if (origin >= 0) atom_add(sums + origin * width, -digit);
    }
  }
}

INLINE long digit_of(global const long* own, size_t size, int plane, int planes, int copies) {
  long total = 0;
  for (int copy = 0; copy < copies && plane < planes; copy++) {
    total += own[(copy * planes + plane) * size];
  }
  return total;
}

INLINE double power_of_two(int exponent) { return as_double((long)(exponent + 1023) << 52); }

// The three leading digits and a sticky bit make two exact floats, whose sum rounds once.
kernel WORKGROUP_OF(THREADS) void round_sums(MATRIX, DIGITS, global double* totals,
                                             global int* status) {
  const size_t own = get_global_id(0), size = (size_t)k * (dims + 1);
  if (own >= size) return;
  long carry = 0;
  for (int plane = 0; plane < planes; plane++) {
    carry = (carry + digit_of(digits + own, size, plane, planes, copies)) >> DIGIT_BITS;
  }
  const int sign = carry < 0 ? -1 : 1;

  long last = 0, before_last = 0, below = 0, high = 0, low = 0;
  int top = 0;
  carry = 0;
  for (int plane = 0; plane < planes + 2; plane++) {  // two more digits take the carries
    carry += sign * digit_of(digits + own, size, plane, planes, copies);
    const long digit = carry & DIGIT_MASK;
    carry >>= DIGIT_BITS;
    if (digit) {
      high = digit << 15 | last >> 15;
      low = ((last & 0x7FFF) << DIGIT_BITS | before_last) << 1 | (below != 0);
      top = plane;
    }
    below |= before_last;
    before_last = last;
    last = digit;
  }
  const int unit = lowest + (top - 2) * DIGIT_BITS - 1;
  const double total = (double)high * 0x1p46 + (double)low;
  totals[own] = sign * total * power_of_two(unit / 2) * power_of_two(unit - unit / 2);
  if (own % (dims + 1) == dims) status[EMPTY + own / (dims + 1)] = total == 0;
}

// A workgroup takes a centre. Under cosine, its first eight threads are the formula's partial sums.
kernel WORKGROUP_OF(THREADS) void move_centres(MATRIX, global const double* totals,
                                               global const double* before, int k,
                                               global const double* numbers, global double* centres,
                                               global int* status) {
  local double partial[8];
  local int sizable;
  const size_t own = get_global_id(0) / THREADS;
  const int thread = get_local_id(0);
  totals += own * (dims + 1), before += own * dims, centres += own * dims;
  const double weight = totals[dims], largest = numbers[LARGEST];
  if (thread == 0) sizable = 0;
  barrier(CLK_LOCAL_MEM_FENCE);
  for (int i = thread; i < dims && weight > 0; i += THREADS) {
    centres[i] = fmin(fmax(totals[i] / weight, -largest), largest);
    if (fabs(centres[i]) >= numbers[SMALLEST]) sizable = 1;
  }
  barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
  if (COSINE && sizable && thread < 8) {
    double squares = 0;
    for (int i = thread; i < dims; i += 8) squares += centres[i] * centres[i];
    partial[thread] = squares;
  }
  barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
  const double divisor = COSINE && sizable ? sqrt(tree_sum(vload8(0, partial))) : 1;
  for (int i = thread; i < dims; i += THREADS) {
    const bool found = COSINE ? sizable : weight > 0;
    centres[i] = !found ? before[i] : !sizable ? 0 : COSINE ? centres[i] / divisor : centres[i];
    if (centres[i] != before[i]) status[MOVED] = 1;
  }
}
