#include "api/sleep.hpp"

#include <ranges>

#include "api/host_copy.hpp"
#include "api/pools.hpp"
#include "core/error.hpp"
#include "core/notices.hpp"
#include "neighbours/shortage.hpp"

namespace oakum {
namespace {

struct Bed {
  std::mutex mutex;
  std::map<Pool*, std::unique_ptr<HostCopy>> copies;
  std::atomic<std::size_t> bytes{0};
};

Bed& bed_of(int index) {
  static auto* beds = new Bed[kMaxGpus];
  return beds[index];
}

// For the gate, and for those who cannot wait for the bed's mutex.
void publish(int index, Bed& bed) {
  std::size_t bytes = 0;
  for (const auto& [pool, copy] : bed.copies) bytes += copy->size;
  bed.bytes = bytes;
  if (bed.copies.empty()) Gpu::at(index).context.alerts &= ~Context::kAsleep;
  const std::lock_guard lock(registry_mutex());
  const bool any = std::ranges::any_of(std::views::iota(0, kMaxGpus), is_asleep);
  any ? void(obstacles |= kParked) : lift(kParked);
}

bool holds_any(int index, std::initializer_list<std::uintptr_t> addresses) {
  Bed& bed = bed_of(index);
  const std::lock_guard lock(bed.mutex);
  return std::ranges::any_of(bed.copies | std::views::values, [&](const auto& copy) {
    return std::ranges::any_of(addresses, [&](std::uintptr_t address) { return copy->holds(address); });
  });
}

// The main pool goes first, since the spill pool takes whatever room there is.
std::size_t bring_back(int index, Bed& bed) {
  std::size_t bytes = 0;
  const OnExit settle([&] { publish(index, bed); });
  for (Pool* pool : pools_of(index)) {
    const auto copy = bed.copies.find(pool);
    if (copy == bed.copies.end()) continue;
    const auto restore = [&](const std::vector<Range>& ranges) {
      copy->second->restore(ranges);
      for (const Range& range : ranges) bytes += range.size;
    };
    if (!pool->unpark(restore)) {
      const std::size_t room = std::min(pool_of(index).free_bytes(), memory_of(index).meter.room());
      pool->held() <= memory_of(index).meter.room() ? note_shortage(pool->gpu->context, pool->held())
                                                    : forget_shortage();
      fail(OAKUM_OUT_OF_MEMORY, index, "Cannot wake ", device_name(index), ": it needs ",
           format_size(pool->held()), ", and there is room for ", format_size(room),
           ". The host still has it all: make room, and wake it again.");
    }
    bed.copies.erase(copy);
  }
  return bytes;
}

}  // namespace

bool is_asleep(int index) {
  const Gpu* gpu = Gpu::if_known(index);
  return gpu && !forked_from_driver() && (gpu->context.alerts & Context::kAsleep);
}

std::size_t parked_bytes(int index) { return bed_of(index).bytes; }

Exclusion::Exclusion(bool only_if_quiet) {
  constexpr double kPatience = 5;
  static auto* turn = new std::mutex;
  std::unique_lock lock(*turn);
  for (unsigned seen = obstacles; seen & kMoving; seen = obstacles) obstacles.wait(seen);
  if (!exclude_others(kMoving, only_if_quiet ? 0 : kPatience))
    fail(OAKUM_IN_USE, kNoParticularDevice,
         "Cannot sleep while another thread is in the driver. Try again later.");
  if (driver_is_closed() || (only_if_quiet && has_work_marks())) {
    lift(kMoving);
    fail(OAKUM_IN_USE, kNoParticularDevice, "Cannot sleep: the process is at work, or is exiting.");
  }
  bypass_.emplace();
}

Slept sleep(int index) {
  if (!driver_started()) return {0, 0};
  const Exclusion exclusion(false);
  return obstacles & kAway ? Slept{0, 0} : park(index);
}

Slept park(int index) {
  Gpu* gpu = Gpu::if_active(index);
  if (!gpu) return {0, 0};
  GpuMemory& memory = memory_of(index);
  Pool& pinned = pinned_pool_of(index);
  Bed& bed = bed_of(index);
  const std::lock_guard lock(bed.mutex);
  gpu->finish_work("sleep");
  empty_cache(index);

  const bool was_asleep = gpu->context.alerts.fetch_or(Context::kAsleep) & Context::kAsleep;
  try {
    for (Pool* pool : memory.pools()) {
      pool->park([&](const std::vector<Range>& ranges) {
        auto copy = std::make_unique<HostCopy>(pinned, ranges);
        copy->save();
        bed.copies[pool] = std::move(copy);
      });
    }
  } catch (...) {
    if (!was_asleep) bring_back(index, bed);  // The caller will go on using the GPU.
    throw;
  }
  publish(index, bed);

  Slept slept{bed.bytes, 0};
  for (const Holding& holding : memory.meter.holdings())
    slept.left += holding.holder.empty() ? holding.bytes : 0;
  return slept;
}

std::size_t wake(int index) {
  if (!is_asleep(index)) return 0;
  return with_room_made([&] {
    const DriverVisit visit(index);
    Bed& bed = bed_of(index);
    const std::lock_guard lock(bed.mutex);
    return bring_back(index, bed);
  });
}

void wake_unasked(int index) {
  if (const std::size_t bytes = wake(index)) {
    post_event("wake", "allocation", index, bytes,
               join("Woke ", device_name(index), ", since its memory was needed."));
  }
}

void wake_for_work(std::initializer_list<std::uintptr_t> addresses, bool may_touch_any) {
  cu::Device current = 0;
  const bool has_context = !may_touch_any && load_driver().CtxGetDevice(&current) == cu::kSuccess;
  for (int index = 0; index < kMaxGpus; ++index) {
    if (!is_asleep(index)) continue;
    if (has_context && index != current && !memory_of(index).has_peers() && !holds_any(index, addresses))
      continue;
    try {
      if (const std::size_t bytes = wake(index))
        post_event("wake", "call", index, bytes, join("Woke ", device_name(index), " for a call."));
    } catch (const Error&) {
      insist();
      throw;
    }
  }
}

}  // namespace oakum
