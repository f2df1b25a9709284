// Other libraries' live allocations, by address.
#pragma once

#include "front/charge.hpp"
#include "front/driver_pools.hpp"

namespace oakum::front {

struct Allocation {
  cu::Address address;
  std::size_t size;
  int gpu;
  cu::Context context;  // Null if the memory outlives every context.
  std::shared_ptr<Charge> charge;
  oakum_block block{};           // Set if it came from the pool.
  std::shared_ptr<void> stay{};  // Set if it keeps the process on the card.

  bool is_adopted() const { return block.opaque != nullptr; }
};

void remember(Allocation allocation);
// Take it out before the driver frees it, since another thread may get the address at once.
std::optional<Allocation> take_out(cu::Address address);
// The adopted allocation that contains the address.
std::optional<Allocation> adopted_at(cu::Address address);

// Drops what a context that has been destroyed took with it.
void forget_context(cu::Context context);
// The same for the GPU's primary context, if it has been reset or released. Returns the one that there is
// now.
cu::Context check_primary_context(int gpu);

}  // namespace oakum::front
