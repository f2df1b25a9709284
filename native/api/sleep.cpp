#include "api/sleep.hpp"

#include "api/host_copy.hpp"
#include "api/pools.hpp"
#include "core/error.hpp"
#include "core/notices.hpp"

namespace oakum {
namespace {

struct Bed {
  std::mutex mutex;
  std::vector<std::pair<Pool*, std::unique_ptr<HostCopy>>> copies;
};

Bed& bed_of(int index) {
  static auto* beds = new Bed[kMaxGpus];
  return beds[index];
}

std::size_t parked_bytes(const Bed& bed) {
  std::size_t bytes = 0;
  for (const auto& [pool, copy] : bed.copies) bytes += copy->size;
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
  pool_of(index);
  Bed& bed = bed_of(index);
  const std::lock_guard lock(bed.mutex);
  gpu->finish_work("sleep");
  empty_cache(index);

  gpu->context.alerts |= Context::kAsleep;
  const OnExit stay_awake([&] {
    if (bed.copies.empty()) gpu->context.alerts &= ~Context::kAsleep;
  });
  for (Pool* pool : pools_of(index)) {
    pool->park([&](const std::vector<Range>& ranges) {
      auto copy = std::make_unique<HostCopy>(pinned_pool_of(index), ranges);
      copy->save();
      bed.copies.emplace_back(pool, std::move(copy));
    });
  }
  std::size_t left = 0;
  for (const Holding& holding : memory_of(index).meter.holdings())
    left += holding.holder.empty() ? holding.bytes : 0;
  return {parked_bytes(bed), left};
}

std::size_t wake(int index) {
  if (!is_asleep(index)) return 0;
  Bed& bed = bed_of(index);
  const std::lock_guard lock(bed.mutex);
  const std::size_t bytes = parked_bytes(bed);
  for (; !bed.copies.empty(); bed.copies.erase(bed.copies.begin())) {
    const auto& [pool, copy] = bed.copies.front();
    if (pool->unpark([&] { copy->restore(); })) continue;
    const std::size_t room = std::min(pool_of(index).free_bytes(), memory_of(index).meter.room());
    fail(OAKUM_OUT_OF_MEMORY, index, "Cannot wake ", device_name(index), ": it needs ",
         format_size(copy->size), ", and there is room for ", format_size(room),
         ". The host still has it all: make room, and wake it again.");
  }
  Gpu::at(index).context.alerts &= ~Context::kAsleep;
  return bytes;
}

void wake_unasked(int index) {
  if (const std::size_t bytes = wake(index)) {
    post_notice("wake", index, bytes, join("Woke ", device_name(index), ", since its memory was needed."));
  }
}

}  // namespace oakum
