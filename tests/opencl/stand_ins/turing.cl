// PTX ISA, "Matrix Fragments for mma.m8n8k16".
#define DEPTH 16
#define A_LANE(m, k) (m * 4 + k / 4)
#define A_BYTE(m, k) (k % 4)
#define B_LANE A_LANE
#define B_BYTE A_BYTE
#define C_M(lane, v) (lane / 4)
#define C_N(lane, v) (lane % 4 * 2 + v)
#define asm(...) emulate(exchange, &a, 4, &b, 4, sums, 2)
