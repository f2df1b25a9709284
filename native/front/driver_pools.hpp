// The driver's own pools, which serve stream-ordered allocations and keep what is freed.
#pragma once

#include "front/hooks.hpp"

namespace oakum::front {

// Its GPU, if that is known.
std::optional<int> gpu_of(MemoryPool pool);
// From now on its idle memory counts towards the limit.
void watch_driver_pool(int gpu, MemoryPool pool);

// Enters in the ledger the idle bytes that the pools mean to keep. Returns the other idle bytes, which go at
// the next synchronisation, without our hearing of it.
std::size_t count_driver_pools(int gpu);
// For an allocation that may reuse them. Count them again afterwards.
void uncount_driver_pools(int gpu);
void trim_driver_pools(int gpu);

}  // namespace oakum::front
