// RDNA3's V_WMMA_I32_16X16X16_IU8. Both halves of a wave must hold the operands, so both are read.
#define __GFX11__ 1
#define DEPTH 16
#define A_LANE(m, k) (m + k % 2 * 16)
#define A_BYTE(m, k) k
#define B_LANE A_LANE
#define B_BYTE A_BYTE
#define C_M(lane, v) (2 * v + lane / 16)
#define C_N(lane, v) (lane % 16)
#define __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32(a_signed, a, b_signed, b, c, clamp) \
  EMULATED(int4, a, int4, b, int8, c) * (int)(a_signed && b_signed)
