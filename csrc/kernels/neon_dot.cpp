// Arm64 with the dot product extension: Apple silicon, Graviton 2 and later.
#if defined(SUREFOOT_ARM)
#include "neon_ops.h"

namespace surefoot {

extern const Kernel kNeonDot = make_kernel<NeonOps>("neon-dot");

}  // namespace surefoot
#endif
