// Serves other libraries' plain allocations from the pool, with the meaning that the driver gives them.
#pragma once

#include "front/allocations.hpp"

namespace oakum::front {

// Ready for any stream. Throws if it does not fit.
cu::Address adopt(int gpu, cu::Context context, std::size_t size);
// With `wait`, returns only when all work in the context has finished, as the driver's free does.
cu::Result free_adopted(const Allocation& allocation, bool wait);

}  // namespace oakum::front
