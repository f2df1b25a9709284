// Memory that processes share, for the service's weights and messages.
#pragma once

#include "python/bridge.hpp"

namespace oakum::python {

void bind_sharing(nb::module_& module);

}  // namespace oakum::python
