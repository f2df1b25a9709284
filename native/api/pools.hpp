// The process's pools, and what is done to a whole device. The C interface and Python both come through here.
#pragma once

#include "api/gpu_memory.hpp"
#include "handles/library.hpp"
#include "pool/pool.hpp"

namespace oakum {

namespace detail {
extern std::atomic<Pool*> pools[kMaxGpus + 1];
}

inline Pool* existing_pool(int device) {
  const auto slot = static_cast<unsigned>(device) + 1;
  return slot <= kMaxGpus ? detail::pools[slot].load(std::memory_order_acquire) : nullptr;
}

// Starts the driver for a GPU, and makes no context.
Pool& pool_of(int device);
GpuMemory& memory_of(int gpu);
// Those that exist. Pinned ones count under the CPU.
std::vector<Pool*> pools_of(int device);
// For copies to and from that GPU.
Pool& pinned_pool_of(int gpu);

// For a device or OAKUM_ALL_DEVICES.
void configure(int device, const SettingChanges& changes);
// Pinned memory counts under the CPU. Starts nothing.
Pool::Figures figures_of(int device);
// The pool's idle memory and the libraries' idle handles, for a device or OAKUM_ALL_DEVICES. Returns the
// bytes.
std::size_t empty_cache(int device);

// If a new handle does not fit, empties the cache and tries again.
HandleShelf::Loan borrow_handle(HandleLibrary& library, int device, void* stream);

// Throws what reset() would for borrowed handles or a fault. Returns whether there is a context.
bool check_resettable(int gpu);
void reset(int gpu, bool force);

}  // namespace oakum
