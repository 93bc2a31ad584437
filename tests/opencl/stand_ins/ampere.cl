// PTX ISA, "Matrix Fragments for mma.m16n8k32".
#define DEPTH 32
#define A_LANE(m, k) (m % 8 * 4 + k % 16 / 4)
#define A_BYTE(m, k) ((m / 8 + k / 16 * 2) * 4 + k % 4)
#define B_LANE(n, k) (n * 4 + k % 16 / 4)
#define B_BYTE(n, k) (k / 16 * 4 + k % 4)
#define C_M(lane, v) (lane / 4 + v / 2 * 8)
#define C_N(lane, v) (lane % 4 * 2 + v % 2)
#define asm(...) emulate(exchange, &a, 16, &b, 8, sums, 4)
