#include "api/gpu_memory.hpp"

#include "api/sleep.hpp"
#include "core/error.hpp"
#include "core/text.hpp"
#include "handles/library.hpp"
#include "pool/runs.hpp"

namespace oakum {

GpuMemory::GpuMemory(Gpu& gpu)
    : meter(gpu.context.uuid, gpu.context.total),
      pool(gpu.context.index, std::make_unique<GpuBackend>(gpu.context, meter), &gpu) {
  pool.keeper = this;
}

void GpuMemory::check_settings(const Settings& settings) {
  pool.check_settings(settings);
  const bool begins_to_spill = !spill_ && settings.spill && settings.spill->of(pool.total_bytes()) > 0;
  if (begins_to_spill && !SpillBackend::is_possible(pool.gpu->context)) {
    refuse(
        "spill must be 0 on ", device_name(pool.device),
        ", whose driver cannot put host memory at GPU addresses. That needs CUDA 12.2 or later, and may be "
        "missing under WSL.");
  }
}

bool GpuMemory::adopt(Settings settings) {
  check_settings(settings);
  const std::size_t total = pool.total_bytes();
  if (const auto limit = limit_in_runs(settings.limit, total)) settings.limit = Amount{*limit, {}};
  const std::size_t budget = settings.spill ? settings.spill->of(total) : 0;
  meter.limit = settings.limit ? settings.limit->of(total) : kUnlimited;
  if (budget > 0 && !spill_) {
    auto* made = new Spill(pool, meter);
    made->pool.keeper = this;
    for (const int peer : peers_) made->pool.add_peer(peer);
    spill_ = made;
  }
  const bool less_may_spill = budget < spill_budget();
  if (Spill* spill = spill_) spill->set_budget(budget);
  return pool.adopt(settings) || less_may_spill;
}

std::vector<Pool*> GpuMemory::pools() {
  Spill* spill = spill_;
  return spill ? std::vector{&pool, &spill->pool} : std::vector{&pool};
}

void GpuMemory::add_peer(int peer) {
  std::unique_lock lock(registry_mutex());
  peers_.insert(peer);
  lock.unlock();
  for (Pool* each : pools()) each->add_peer(peer);
}

bool GpuMemory::has_peers() {
  const std::lock_guard lock(registry_mutex());
  return !peers_.empty();
}

// The two pools peak at different times, so their sum is noted whenever a block spills or somebody asks.
Pool::Figures GpuMemory::figures() {
  const Pool::Figures own = pool.figures(), more = spill_ ? spill_.load()->pool.figures() : Pool::Figures{};
  const std::size_t used = own.used + more.used;
  for (std::size_t seen = joint_peak_; seen < used && !joint_peak_.compare_exchange_weak(seen, used);) {
  }
  return {used, own.cached + more.cached, std::max({own.peak, more.peak, joint_peak_.load()})};
}

std::size_t GpuMemory::spilled() { return spill_ ? spill_.load()->spilled() : 0; }
std::size_t GpuMemory::spill_budget() { return spill_ ? spill_.load()->budget() : 0; }
void GpuMemory::wake() { wake_unasked(pool.device); }

std::optional<oakum_block> GpuMemory::rescue(std::size_t size, const StreamIdentity& stream) {
  Spill* spill = spill_;
  // Handles count towards no limit, so they only help when it is the card that is full.
  const bool card_is_short = size <= pool.total_bytes() && pool.free_bytes() < size + 2 * kMiB;
  bool made_room = card_is_short && HandleLibrary::destroy_idle(*pool.gpu);
  made_room |= spill && spill->make_way(size);
  if (const auto tidy = tidy_front.load()) {
    const std::size_t before = std::min(meter.room(), pool.free_bytes()) + pool.figures().cached;
    tidy(pool.device);
    made_room |= std::min(meter.room(), pool.free_bytes()) + pool.figures().cached > before;
  }
  if (const auto block = made_room ? pool.allocate_if_possible(size, stream) : std::nullopt) return block;
  if (!spill || spill->budget() == 0) return {};
  const std::optional<oakum_block> block = spill->allocate(size, stream);
  figures();
  return block;
}

}  // namespace oakum
