// CDNA3's V_MFMA_I32_16X16X32_I8.
#define __gfx942__ 1
#define DEPTH 32
#define A_LANE(m, k) (m + k / 8 * 16)
#define A_BYTE(m, k) (k % 8)
#define B_LANE A_LANE
#define B_BYTE A_BYTE
#define C_M(lane, v) (lane / 16 * 4 + v)
#define C_N(lane, v) (lane % 16)
#define __builtin_amdgcn_mfma_i32_16x16x32_i8(a, b, c, ...) EMULATED(long, a, long, b, int4, c)
