// Hooks for what happens to contexts: their start and end, and their access to each other's memory.
#include "api/watcher.hpp"
#include "front/allocations.hpp"

namespace oakum::front {
namespace {

[[gnu::constructor]] void offer_tidying() {
  GpuMemory::tidy_front = [](int gpu) {
    const DriverVisit visit(gpu);
    check_primary_context(gpu);
    trim_driver_pools(gpu);
  };
}

void recheck(cu::Device device) {
  if (Gpu::if_known(device)) check_primary_context(device);
}

}  // namespace

cu::Result cuDevicePrimaryCtxRetain(cu::Context* context, cu::Device device) {
  const auto call = [&] { return NEXT(cuDevicePrimaryCtxRetain)(context, device); };
  const auto watched = [&] {
    if (device < 0 || !driver_started() || device >= std::min(start_driver(), kMaxGpus)) return call();
    const Context& ours = Gpu::at(device).context;
    const auto announced = neighbours::announce_context(ours);
    const cu::Result result = take_memory(ours, 0, call);
    if (result == cu::kSuccess) join_neighbours(device);
    return result;
  };
  return hooked(watched, call);
}

cu::Result cuCtxDestroy_v2(cu::Context context) {
  return followed([&] { return NEXT(cuCtxDestroy_v2)(context); }, [&] { forget_context(context); });
}

cu::Result cuDevicePrimaryCtxReset_v2(cu::Device device) {
  return followed([&] { return NEXT(cuDevicePrimaryCtxReset_v2)(device); }, [&] { recheck(device); });
}

cu::Result cuDevicePrimaryCtxRelease_v2(cu::Device device) {
  return followed([&] { return NEXT(cuDevicePrimaryCtxRelease_v2)(device); }, [&] { recheck(device); });
}

// The driver's own grant covers plain allocations only.
cu::Result cuCtxEnablePeerAccess(cu::Context peer, unsigned flags) {
  return followed([&] { return NEXT(cuCtxEnablePeerAccess)(peer, flags); },
                  [&] {
                    const std::optional<int> reader = current_gpu(), owner = gpu_of(peer);
                    if (reader && owner) memory_of(*owner).add_peer(*reader);
                  });
}

}  // namespace oakum::front
