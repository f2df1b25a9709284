#include "api/sleep.hpp"

#include "api/host_copy.hpp"
#include "api/pools.hpp"
#include "core/error.hpp"
#include "core/notices.hpp"

namespace oakum {
namespace {

struct Bed {
  std::mutex mutex;
  std::map<Pool*, std::unique_ptr<HostCopy>> copies;
};

Bed& bed_of(int index) {
  static auto* beds = new Bed[kMaxGpus];
  return beds[index];
}

// The main pool goes first, since the spill pool takes whatever room there is.
std::size_t bring_back(int index, Bed& bed) {
  std::size_t bytes = 0;
  for (Pool* pool : pools_of(index)) {
    const auto copy = bed.copies.find(pool);
    if (copy == bed.copies.end()) continue;
    const auto restore = [&](const std::vector<Range>& ranges) {
      copy->second->restore(ranges);
      for (const Range& range : ranges) bytes += range.size;
    };
    if (!pool->unpark(restore)) {
      const std::size_t room = std::min(pool_of(index).free_bytes(), memory_of(index).meter.room());
      fail(OAKUM_OUT_OF_MEMORY, index, "Cannot wake ", device_name(index), ": it needs ",
           format_size(pool->held()), ", and there is room for ", format_size(room),
           ". The host still has it all: make room, and wake it again.");
    }
    bed.copies.erase(copy);
  }
  Gpu::at(index).context.alerts &= ~Context::kAsleep;
  return bytes;
}

}  // namespace

bool is_asleep(int index) {
  const Gpu* gpu = Gpu::if_known(index);
  return gpu && !forked_from_driver() && (gpu->context.alerts & Context::kAsleep);
}

Slept sleep(int index) {
  Gpu* gpu = Gpu::if_active(index);
  if (!gpu) return {0, 0};
  GpuMemory& memory = memory_of(index);
  Bed& bed = bed_of(index);
  const std::lock_guard lock(bed.mutex);
  gpu->finish_work("sleep");
  empty_cache(index);

  const bool was_asleep = gpu->context.alerts.fetch_or(Context::kAsleep) & Context::kAsleep;
  try {
    for (Pool* pool : memory.pools()) {
      pool->park([&](const std::vector<Range>& ranges) {
        auto copy = std::make_unique<HostCopy>(pinned_pool_of(index), ranges);
        copy->save();
        bed.copies[pool] = std::move(copy);
      });
    }
  } catch (...) {
    if (!was_asleep) bring_back(index, bed);  // The caller will go on using the GPU.
    throw;
  }
  if (bed.copies.empty()) gpu->context.alerts &= ~Context::kAsleep;

  Slept slept{0, 0};
  for (const auto& [pool, copy] : bed.copies) slept.parked += copy->size;
  for (const Holding& holding : memory.meter.holdings())
    slept.left += holding.holder.empty() ? holding.bytes : 0;
  return slept;
}

std::size_t wake(int index) {
  if (!is_asleep(index)) return 0;
  Bed& bed = bed_of(index);
  const std::lock_guard lock(bed.mutex);
  return bring_back(index, bed);
}

void wake_unasked(int index) {
  if (const std::size_t bytes = wake(index)) {
    post_notice("wake", index, bytes, join("Woke ", device_name(index), ", since its memory was needed."));
  }
}

}  // namespace oakum
