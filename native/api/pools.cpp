#include "api/pools.hpp"

#include <pthread.h>

#include "api/sleep.hpp"
#include "api/watcher.hpp"
#include "core/error.hpp"

namespace oakum {

std::atomic<Pool*> detail::pools[kMaxGpus + 1];

namespace {

std::atomic<Pool*> pinned_pools[kMaxGpus];

// The host's pool goes on working in a forked child, so no thread may be inside it at the fork.
void protect_host_pool_from_fork() {
  pthread_atfork(
      [] {
        registry_mutex().lock();
        existing_pool(OAKUM_CPU)->lock_everything();
      },
      [] {
        existing_pool(OAKUM_CPU)->unlock_everything(false);
        registry_mutex().unlock();
      },
      [] { existing_pool(OAKUM_CPU)->unlock_everything(true); });
}

// A pool is only listed once its settings have been accepted. Until then it waits here for another try.
GpuMemory* gpu_memories[kMaxGpus];

void make_host_pool() {
  std::unique_lock lock(registry_mutex());
  if (detail::pools[0]) return;
  const Settings settings = settings_of(OAKUM_CPU);
  auto* pool = new Pool(OAKUM_CPU, host_backend(), nullptr);
  pool->adopt(settings);
  detail::pools[0] = pool;
  lock.unlock();
  protect_host_pool_from_fork();
}

void make_gpu_pool(Gpu& gpu) {
  const int index = gpu.context.index;
  const DriverVisit visit(index);
  std::unique_lock lock(registry_mutex());
  if (existing_pool(index)) return;
  GpuMemory*& memory = gpu_memories[index];
  if (!memory) memory = new GpuMemory(gpu);
  memory->adopt(settings_of(index));
  detail::pools[index + 1] = &memory->pool;
  lock.unlock();
  join_neighbours(index);
}

// Returns whether its cache should now be emptied.
bool adopt_settings(Pool& pool) {
  const Settings settings = settings_of(pool.device);
  return pool.gpu ? gpu_memories[pool.device]->adopt(settings) : pool.adopt(settings);
}

std::size_t destroy_idle_handles(Gpu& gpu) {
  if (!HandleLibrary::any_idle(gpu)) return 0;
  Pool& pool = pool_of(gpu.context.index);
  const std::size_t before = pool.free_bytes();
  return HandleLibrary::destroy_idle(gpu) ? excess(pool.free_bytes(), before) : 0;
}

}  // namespace

Pool& pool_of(int device) {
  if (!existing_pool(device)) device == OAKUM_CPU ? make_host_pool() : make_gpu_pool(Gpu::at(device));
  return *existing_pool(device);
}

GpuMemory& memory_of(int gpu) { return *gpu_memories[pool_of(gpu).device]; }

Pool& pinned_pool_of(int index) {
  Gpu& gpu = Gpu::at(index);
  const std::lock_guard lock(registry_mutex());
  if (!pinned_pools[index]) {
    auto* pool = new Pool(OAKUM_CPU, pinned_backend(gpu.context), &gpu);
    pool->adopt({.pool = PoolKind::kRound, .limit{}, .reserve{}, .spill{}});
    pinned_pools[index] = pool;
  }
  return *pinned_pools[index];
}

std::vector<Pool*> pools_of(int device) {
  std::vector<Pool*> found{existing_pool(device)};
  if (device == OAKUM_CPU) {
    found.insert(found.end(), std::begin(pinned_pools), std::end(pinned_pools));
  } else if (found[0]) {
    found = memory_of(device).pools();
  }
  // A forked child has its parent's records of the GPUs, and none of the memory.
  std::erase_if(found, [](Pool* pool) { return !pool || (pool->gpu && forked_from_driver()); });
  return found;
}

void configure(int device, const SettingChanges& changes) {
  if (device < OAKUM_ALL_DEVICES) refuse("Unknown device ", device, ".");
  std::vector<Pool*> pools;
  std::optional<DriverVisit> visit;  // Only spilling is checked with the driver.
  if (changes.contains("spill") && driver_started()) visit.emplace(device);
  std::unique_lock lock(registry_mutex());  // So that of two changes, the later is adopted last.
  for (Pool* pool : detail::pools) {
    const bool concerned = pool && (device == OAKUM_ALL_DEVICES || device == pool->device);
    if (concerned && !(pool->gpu && forked_from_driver())) pools.push_back(pool);
  }
  change_settings(device, changes, [&](int index, const Settings& settings) {
    for (Pool* pool : pools) {
      if (index != pool->device) continue;
      pool->gpu ? gpu_memories[index]->check_settings(settings) : pool->check_settings(settings);
    }
  });
  std::erase_if(pools, [](Pool* pool) { return !adopt_settings(*pool); });
  lock.unlock();
  for (Pool* pool : pools) empty_cache(pool->device);
}

Pool::Figures figures_of(int device) {
  if (device != OAKUM_CPU && !pools_of(device).empty()) return memory_of(device).figures();
  Pool::Figures sum{};
  for (Pool* pool : pools_of(device)) {
    const Pool::Figures part = pool->figures();
    sum = {sum.used + part.used, sum.cached + part.cached, sum.peak + part.peak};
  }
  return sum;
}

std::size_t empty_cache(int device) {
  if (device < OAKUM_ALL_DEVICES) refuse("Unknown device ", device, ".");
  std::size_t released = 0;
  if (device == OAKUM_ALL_DEVICES) {
    for (int index = OAKUM_CPU; index < kMaxGpus; ++index) released += empty_cache(index);
    return released;
  }
  const Inquiry present;
  const bool is_away = !present && !driver_is_closed();
  // What a dead context holds can never be given back, and that must not stop the other devices' cleaning.
  const auto unless_lost = [&](auto step) {
    try {
      released += step();
    } catch (const Error& error) {
      if (error.status != OAKUM_CONTEXT_LOST) throw;
    }
  };
  for (Pool* pool : pools_of(device)) {
    if (!(pool->gpu && is_away)) unless_lost([&] { return pool->empty_cache(); });
  }
  if (Gpu* gpu = Gpu::if_known(device); gpu && !forked_from_driver() && !is_away) {
    unless_lost([&] { return destroy_idle_handles(*gpu); });
  }
  return released;
}

HandleShelf::Loan borrow_handle(HandleLibrary& library, int device, void* stream) {
  if (device == OAKUM_CPU) {
    fail(OAKUM_NO_DEVICE, device, "A ", library.recipe.name,
         " handle needs a GPU, and the current device is the CPU.");
  }
  wake_unasked(device);  // A handle that was kept has its own memory parked, if that was adopted.
  try {
    return library.borrow(Gpu::at(device), stream);
  } catch (const Error& error) {
    if (error.status != OAKUM_OUT_OF_MEMORY) throw;
  }
  empty_cache(device);
  return library.borrow(Gpu::at(device), stream);
}

bool check_resettable(int index) {
  Gpu* gpu = Gpu::if_active(index);
  if (!gpu) return false;
  if (gpu->context.fault()) gpu->context.throw_if_lost();
  if (const std::size_t count = HandleShelf::on_loan(index)) {
    fail(OAKUM_IN_USE, index, "Cannot reset ", device_name(index), ": ", count,
         count == 1 ? " handle is" : " handles are", " still borrowed.");
  }
  return true;
}

void reset(int index, bool force) {
  if (!check_resettable(index)) return;
  Gpu& gpu = Gpu::at(index);
  HandleLibrary::destroy_idle(gpu, /*even_if_they_leak=*/true);
  Pool* const pinned = pinned_pools[index];
  const std::size_t on_gpu = figures_of(index).used, on_host = pinned ? pinned->figures().used : 0;
  if (on_gpu + on_host > 0) {
    fail(OAKUM_IN_USE, index, "Cannot reset ", device_name(index), ": ",
         format_size(on_gpu ? on_gpu : on_host), " of ", on_gpu ? "" : "pinned ",
         "buffers are live. Free them first.");
  }
  gpu.finish_work("reset the device");
  empty_cache(index);
  if (pinned) pinned->empty_cache();
  gpu.context.destroy(force);
  if (const auto tidy = GpuMemory::tidy_front.load()) tidy(index);
}

}  // namespace oakum
