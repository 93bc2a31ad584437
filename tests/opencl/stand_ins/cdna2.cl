// CDNA2's V_MFMA_I32_16X16X16I8.
#define __gfx90a__ 1
#define DEPTH 16
#define A_LANE(m, k) (m + k / 4 * 16)
#define A_BYTE(m, k) (k % 4)
#define B_LANE A_LANE
#define B_BYTE A_BYTE
#define C_M(lane, v) (lane / 16 * 4 + v)
#define C_N(lane, v) (lane % 16)
#define __builtin_amdgcn_mfma_i32_16x16x16i8(a, b, c, ...) EMULATED(int, a, int, b, int4, c)
