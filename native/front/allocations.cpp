#include "front/allocations.hpp"

#include <utility>

namespace oakum::front {
namespace {

struct Registry {
  struct Primary {
    std::mutex mutex;
    cu::Context context = nullptr;
    cu::Api::Id id = 0;
  };

  std::mutex mutex;
  std::map<cu::Address, Allocation> allocations;
  Primary primaries[kMaxGpus];
};

Registry& registry() {
  static auto* one = new Registry;
  return *one;
}

}  // namespace

void remember(Allocation allocation) {
  const std::lock_guard lock(registry().mutex);
  registry().allocations.insert_or_assign(allocation.address, allocation);
}

std::optional<Allocation> take_out(cu::Address address) {
  const std::lock_guard lock(registry().mutex);
  auto entry = registry().allocations.extract(address);
  return entry ? std::optional(std::move(entry.mapped())) : std::nullopt;
}

std::optional<Allocation> adopted_at(cu::Address address) {
  if (front_mode() != FrontMode::kAdopt || forked_from_driver()) return {};
  const std::lock_guard lock(registry().mutex);
  const auto after = registry().allocations.upper_bound(address);
  if (after == registry().allocations.begin()) return {};
  const Allocation& found = std::prev(after)->second;
  return found.is_adopted() && address - found.address < found.size ? std::optional(found) : std::nullopt;
}

void forget_context(cu::Context context) {
  forget_captures(context);
  std::vector<Allocation> gone;
  std::unique_lock lock(registry().mutex);
  std::erase_if(registry().allocations, [&](const auto& entry) {
    if (entry.second.context == context) gone.push_back(entry.second);
    return entry.second.context == context;
  });
  lock.unlock();
  // Pages survive their context, but their owner takes them for freed.
  for (const Allocation& allocation : gone) {
    if (allocation.is_adopted()) Pool::free_quiet(allocation.block);
  }
}

cu::Context check_primary_context(int gpu) {
  const Context& context = Gpu::at(gpu).context;
  const cu::Api& api = context.api;
  auto& primary = registry().primaries[gpu];
  const std::lock_guard lock(primary.mutex);
  cu::Api::Id id = 0;
  if (primary.context) {
    const cu::Result result = api.CtxGetId(primary.context, &id);
    if (is_fatal(result) || (result == cu::kSuccess && id == primary.id)) return primary.context;
    forget_context(std::exchange(primary.context, nullptr));
  }
  // Keeping a reference would keep the context alive after its last user has let go.
  if (context.active() && api.DevicePrimaryCtxRetain(&primary.context, context.device) == cu::kSuccess) {
    api.CtxGetId(primary.context, &primary.id);
    api.DevicePrimaryCtxRelease(context.device);
  }
  return primary.context;
}

}  // namespace oakum::front
