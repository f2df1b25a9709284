// Parks a GPU's pooled memory on the host, and brings it back at the same addresses.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <optional>

#include "core/visits.hpp"

namespace oakum {

// Has the GPUs to this thread alone. Throws OAKUM_IN_USE if another stays in the driver, or, when the process
// must have been quiet, if any has worked since the watcher last looked.
class Exclusion {
 public:
  explicit Exclusion(bool only_if_quiet);
  ~Exclusion() { lift(kMoving); }
  Exclusion(const Exclusion&) = delete;

 private:
  std::optional<Bypass> bypass_;
};

struct Slept {
  std::size_t parked;
  std::size_t left;  // Counted memory that is not made of the pool's pages.
};

// Needs an Exclusion.
Slept park(int gpu);
Slept sleep(int gpu);
// Returns the bytes. If it throws, the GPU is still asleep and nothing is lost.
std::size_t wake(int gpu);
// For a call that found the GPU asleep.
void wake_unasked(int gpu);
// Before another library's work on this thread's GPU, which may name `addresses` on any.
void wake_for_work(std::initializer_list<std::uintptr_t> addresses, bool may_touch_any = false);
bool is_asleep(int gpu);
std::size_t parked_bytes(int gpu);

}  // namespace oakum
