#include "front/driver_pools.hpp"

namespace oakum::front {
namespace {

constexpr int kPoolReleaseThreshold = 4, kPoolReservedNow = 5, kPoolUsedNow = 7;

struct DriverPools {
  std::mutex mutex;
  std::map<MemoryPool, std::optional<int>> gpus;
  std::set<MemoryPool> watched[kMaxGpus];
  std::size_t counted[kMaxGpus] = {};
};

DriverPools& driver_pools() {
  static auto* pools = new DriverPools;
  return *pools;
}

// Hold the mutex. It never takes more of the limit than there is.
void enter_idle(int gpu, std::size_t idle) {
  std::size_t& counted = driver_pools().counted[gpu];
  if (idle == counted) return;
  Meter& meter = memory_of(gpu).meter;
  const Ledger::Row row = meter.row("driver-pools");
  meter.refund(row, counted);
  meter.note(row, counted = std::min(idle, meter.room()));
}

std::size_t survey(int gpu, bool trim) {
  const std::lock_guard lock(driver_pools().mutex);
  std::size_t idle = 0, kept = 0;
  for (const MemoryPool pool : driver_pools().watched[gpu]) {
    int mode = cu::kCaptureModeRelaxed;  // These calls are ours, and must not spoil the library's capture.
    std::uint64_t reserved = 0, used = 0, threshold = 0;
    load_driver().ThreadExchangeStreamCaptureMode(&mode);
    if (trim) NEXT(cuMemPoolTrimTo)(pool, 0);
    NEXT(cuMemPoolGetAttribute)(pool, kPoolReservedNow, &reserved);
    NEXT(cuMemPoolGetAttribute)(pool, kPoolUsedNow, &used);
    NEXT(cuMemPoolGetAttribute)(pool, kPoolReleaseThreshold, &threshold);
    load_driver().ThreadExchangeStreamCaptureMode(&mode);
    idle += excess(reserved, used);
    kept += excess(std::min(reserved, threshold), used);
  }
  enter_idle(gpu, kept);
  return idle - driver_pools().counted[gpu];
}

// Managed memory that prefers no GPU has no owner: it moves to whichever uses it.
std::optional<int> device_at(const cu::Location& location, int type) {
  if (location.type == cu::kLocationTypeDevice) return location.id;
  return type == cu::kAllocationTypePinned ? std::optional<int>(OAKUM_CPU) : std::nullopt;
}

// `owner` is called only once the driver has accepted the arguments.
template <typename Call, typename Owner>
cu::Result learn_owner(MemoryPool* pool, Call call, Owner owner) {
  const auto body = [&] {
    const cu::Result result = call();
    const std::lock_guard lock(driver_pools().mutex);
    if (result == cu::kSuccess) driver_pools().gpus[*pool] = owner();
    return result;
  };
  return hooked(body, call);
}

// For a call that changes what a pool keeps.
template <typename Call>
cu::Result recounted(MemoryPool pool, bool destroys, Call call) {
  const auto body = [&] {
    DriverPools& pools = driver_pools();
    std::unique_lock lock(pools.mutex);
    const cu::Result result = call();
    if (result != cu::kSuccess) return result;
    if (destroys) pools.gpus.erase(pool);
    for (int gpu = 0; gpu < kMaxGpus; ++gpu) {
      if (!(destroys ? pools.watched[gpu].erase(pool) : pools.watched[gpu].count(pool))) continue;
      lock.unlock();
      survey(gpu, false);
      break;
    }
    return result;
  };
  return hooked(body, call);
}

}  // namespace

std::optional<int> gpu_of(MemoryPool pool) {
  const std::lock_guard lock(driver_pools().mutex);
  const auto known = driver_pools().gpus.find(pool);
  return known == driver_pools().gpus.end() ? std::nullopt : known->second;
}

void watch_driver_pool(int gpu, MemoryPool pool) {
  const std::lock_guard lock(driver_pools().mutex);
  driver_pools().watched[gpu].insert(pool);
}

std::size_t count_driver_pools(int gpu) { return survey(gpu, false); }
void trim_driver_pools(int gpu) { survey(gpu, true); }

void uncount_driver_pools(int gpu) {
  const std::lock_guard lock(driver_pools().mutex);
  enter_idle(gpu, 0);
}

cu::Result cuDeviceGetMemPool(MemoryPool* pool, cu::Device device) {
  return learn_owner(pool, [&] { return NEXT(cuDeviceGetMemPool)(pool, device); }, [&] { return device; });
}

cu::Result cuDeviceGetDefaultMemPool(MemoryPool* pool, cu::Device device) {
  return learn_owner(
      pool, [&] { return NEXT(cuDeviceGetDefaultMemPool)(pool, device); }, [&] { return device; });
}

cu::Result cuMemGetMemPool(MemoryPool* pool, const cu::Location* location, int type) {
  return learn_owner(
      pool, [&] { return NEXT(cuMemGetMemPool)(pool, location, type); },
      [&] { return device_at(*location, type); });
}

cu::Result cuMemGetDefaultMemPool(MemoryPool* pool, const cu::Location* location, int type) {
  return learn_owner(
      pool, [&] { return NEXT(cuMemGetDefaultMemPool)(pool, location, type); },
      [&] { return device_at(*location, type); });
}

// A pool's properties begin as an allocation's do.
cu::Result cuMemPoolCreate(MemoryPool* pool, const cu::AllocationProperties* properties) {
  return learn_owner(
      pool, [&] { return NEXT(cuMemPoolCreate)(pool, properties); },
      [&] { return device_at(properties->location, properties->type); });
}

cu::Result cuMemPoolTrimTo(MemoryPool pool, std::size_t kept) {
  return recounted(pool, false, [&] { return NEXT(cuMemPoolTrimTo)(pool, kept); });
}

cu::Result cuMemPoolSetAttribute(MemoryPool pool, int attribute, void* value) {
  return recounted(pool, false, [&] { return NEXT(cuMemPoolSetAttribute)(pool, attribute, value); });
}

cu::Result cuMemPoolDestroy(MemoryPool pool) {
  return recounted(pool, true, [&] { return NEXT(cuMemPoolDestroy)(pool); });
}

}  // namespace oakum::front
