#include "front/charge.hpp"

#include <utility>

#include "api/sleep.hpp"
#include "core/clock.hpp"
#include "front/caller.hpp"
#include "front/driver_pools.hpp"

namespace oakum::front {

std::shared_ptr<Charge> Charge::admit(int gpu, std::size_t bytes, bool stream_ordered) {
  wake_unasked(gpu);
  Meter& meter = memory_of(gpu).meter;
  const Ledger::Row row = meter.row(calling_library());
  const auto charge = [&] {
    if (stream_ordered) uncount_driver_pools(gpu);
    return meter.charge(row, bytes, stream_ordered ? 0 : count_driver_pools(gpu));
  };
  if (!charge()) {
    if (bytes > meter.limit) return nullptr;
    for (Pool* pool : pools_of(gpu)) pool->empty_cache();
    trim_driver_pools(gpu);
    if (!charge()) return nullptr;
  }
  return std::make_shared<Charge>(meter, row, bytes);
}

std::shared_ptr<Charge> Charge::attribute(int gpu, std::size_t bytes) {
  Meter& meter = memory_of(gpu).meter;
  const Ledger::Row row = meter.row(calling_library(), true);
  meter.note(row, bytes);
  return std::make_shared<Charge>(meter, row, bytes);
}

void leave_first_refusal_to_the_caller() {
  constexpr double kLongestEmptying = 2;
  thread_local double refused_at = -kLongestEmptying;
  const std::string& caller = calling_library();
  if (caller != "torch" && caller != "libc10_cuda" && caller != "cupy" && caller != "cupy_backends") return;
  if (Retries::are_under_way()) return;
  if (seconds_now() > std::exchange(refused_at, seconds_now()) + kLongestEmptying) forget_shortage();
}

}  // namespace oakum::front
