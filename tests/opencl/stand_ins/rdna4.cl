// RDNA4's V_WMMA_I32_16X16X16_IU8.
#define __GFX12__ 1
#define DEPTH 16
#define A_LANE(m, k) (m + k / 8 * 16)
#define A_BYTE(m, k) (k % 8)
#define B_LANE A_LANE
#define B_BYTE A_BYTE
#define C_M(lane, v) (lane / 16 * 8 + v)
#define C_N(lane, v) (lane % 16)
#define __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32_gfx12(a_signed, a, b_signed, b, c, clamp) \
  EMULATED(int2, a, int2, b, int8, c) * (int)(a_signed && b_signed)
