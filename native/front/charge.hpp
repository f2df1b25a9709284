// Another library's memory as the meter sees it.
#pragma once

#include "front/hooks.hpp"

namespace oakum::front {

// Refunds the bytes when it goes.
class Charge {
 public:
  // To the calling library. None if it would pass the limit even with the caches emptied.
  // A stream-ordered allocation may reuse what the driver's own pools have cached.
  static std::shared_ptr<Charge> admit(int gpu, std::size_t bytes, bool stream_ordered = false);
  // For a block of the pool, which has paid for it.
  static std::shared_ptr<Charge> attribute(int gpu, std::size_t bytes);

  Charge(Meter& meter, Ledger::Row row, std::size_t bytes) : meter_(meter), row_(row), bytes_(bytes) {}
  ~Charge() { meter_.refund(row_, bytes_); }
  Charge(const Charge&) = delete;

 private:
  Meter& meter_;
  const Ledger::Row row_;
  const std::size_t bytes_;
};

// PyTorch and CuPy empty their own caches when they are first refused, which is cheaper than any neighbour's
// leaving, and then ask again.
void leave_first_refusal_to_the_caller();

// If the card is full, empties the pool's cache and calls again.
template <typename Call>
cu::Result with_room(int gpu, std::size_t bytes, Call call) {
  const auto attempt = [&] { return take_memory(Gpu::at(gpu).context, bytes, call); };
  const cu::Result result = attempt();
  return result == cu::kOutOfMemory && Meter::binds_others() && empty_cache(gpu) > 0 ? attempt() : result;
}

}  // namespace oakum::front
