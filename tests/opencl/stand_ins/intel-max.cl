// cl_intel_subgroup_matrix_multiply_accumulate, where the smallest sub-group is 16.
#define DEPTH 32
#define A_LANE(m, k) (k / 2)
#define A_BYTE(m, k) (m * 2 + k % 2)
#define B_LANE(n, k) n
#define B_BYTE(n, k) k
#define C_M(lane, v) v
#define C_N(lane, v) lane
#define intel_sub_group_i8_i8_matrix_mad_k32(a, b, c) EMULATED(short8, a, int8, b, int8, c)
