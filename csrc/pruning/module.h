#pragma once

#include "../bindings.h"

namespace surefoot {

void bind_tree(nb::module_&);

}  // namespace surefoot
