// The driver's own pools, behind stream-ordered allocation.
#pragma once

#include "call.hpp"

namespace oakum::sim {

// For a stream-ordered region that is being erased.
void return_to_pool(const Region& region);

// What a wait for the GPU does: its pools give up the idle memory above their thresholds.
void trim_pools(const Card& card);

}  // namespace oakum::sim
