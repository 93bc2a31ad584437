// What every program begins with. Capitals that no file defines come from sources.py.

// PoCL 3.1 crashes on a function that takes local memory and is not inlined.
#define INLINE static inline __attribute__((always_inline))
// NVIDIA takes seconds to compile what these keep from being repeated.
#define NOINLINE static __attribute__((noinline))
#define ROLLED _Pragma("unroll 1")
#define UNROLL _Pragma("unroll")
#define EACH(i, count) UNROLL for (int i = 0; i < (count); i++)
#define WORKGROUP_OF(threads) __attribute__((reqd_work_group_size(threads, 1, 1)))

// TILE_FACTORS of _protocols/bounds.py. Each half of a tile has its own, as the native core packs
// that many rows together.
#define HALF_TILE (TILE / 2)
typedef struct {
  float step, max_bias, residual, length, slack, group_slack;
} Factors;
