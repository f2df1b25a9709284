#include "front/charge.hpp"

#include "api/sleep.hpp"
#include "front/caller.hpp"

namespace oakum::front {
namespace {

constexpr int kPoolReservedNow = 5, kPoolUsedNow = 7;

struct DriverPools {
  std::mutex mutex;
  std::map<MemoryPool, int> gpus;
};

DriverPools& driver_pools() {
  static auto* pools = new DriverPools;
  return *pools;
}

template <typename Visit>
void for_each_driver_pool(int gpu, Visit visit) {
  const std::lock_guard lock(driver_pools().mutex);
  if (driver_pools().gpus.empty()) return;
  int mode = cu::kCaptureModeRelaxed;  // These calls are ours, and must not spoil the library's capture.
  load_driver().ThreadExchangeStreamCaptureMode(&mode);
  for (const auto& [pool, owner] : driver_pools().gpus) {
    if (owner == gpu) visit(pool);
  }
  load_driver().ThreadExchangeStreamCaptureMode(&mode);
}

}  // namespace

void note_driver_pool(int gpu, MemoryPool pool) {
  const std::lock_guard lock(driver_pools().mutex);
  driver_pools().gpus[pool] = gpu;
}

void forget_driver_pool(MemoryPool pool) {
  const std::lock_guard lock(driver_pools().mutex);
  driver_pools().gpus.erase(pool);
}

std::size_t idle_in_driver_pools(int gpu) {
  std::size_t idle = 0;
  for_each_driver_pool(gpu, [&](MemoryPool pool) {
    std::uint64_t reserved = 0, used = 0;
    NEXT(cuMemPoolGetAttribute)(pool, kPoolReservedNow, &reserved);
    NEXT(cuMemPoolGetAttribute)(pool, kPoolUsedNow, &used);
    idle += excess(reserved, used);
  });
  return idle;
}

void trim_driver_pools(int gpu) {
  for_each_driver_pool(gpu, [](MemoryPool pool) { NEXT(cuMemPoolTrimTo)(pool, 0); });
}

std::shared_ptr<Charge> Charge::admit(int gpu, std::size_t bytes, bool stream_ordered) {
  wake_unasked(gpu);
  Meter& meter = memory_of(gpu).meter;
  const Ledger::Row row = meter.row(calling_library());
  const auto charge = [&] {
    const bool idle_counts = !stream_ordered && Meter::binds_others() && meter.limit != kUnlimited;
    return meter.charge(row, bytes, idle_counts ? idle_in_driver_pools(gpu) : 0);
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

}  // namespace oakum::front
