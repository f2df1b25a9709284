// Names the library that is allocating.
#pragma once

#include <string>

namespace oakum::front {

// The first on this thread's stack that is more than a way to reach the driver. The reference stays valid.
const std::string& calling_library();

}  // namespace oakum::front
