// Which kernels this processor can run.
#pragma once

#include <vector>

#include "kernel.h"

namespace surefoot {

// Fastest first. The last one is the portable kernel.
const std::vector<const Kernel*>& supported_kernels();

}  // namespace surefoot
