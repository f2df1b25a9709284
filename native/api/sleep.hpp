// Parks a GPU's pooled memory on the host, and brings it back at the same addresses.
#pragma once

#include <cstddef>

namespace oakum {

struct Slept {
  std::size_t parked;
  std::size_t left;  // Counted memory that is not made of the pool's pages.
};

// Nothing may use the GPU until it wakes.
Slept sleep(int gpu);
// Returns the bytes. If it throws, the GPU is still asleep and nothing is lost.
std::size_t wake(int gpu);
// For a call that found the GPU asleep.
void wake_unasked(int gpu);
bool is_asleep(int gpu);

}  // namespace oakum
