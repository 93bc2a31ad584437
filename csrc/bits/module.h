// The submodule `bits` of the native core.
#pragma once

#include <nanobind/nanobind.h>

namespace surefoot {

void bind_bits(nanobind::module_);

}  // namespace surefoot
