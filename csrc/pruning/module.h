#pragma once

#include "../bindings.h"

namespace surefoot {

void bind_tree(nb::module_&);
void bind_pruned_scan(nb::module_&);

}  // namespace surefoot
