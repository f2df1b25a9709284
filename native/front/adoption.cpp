#include "front/adoption.hpp"

namespace oakum::front {

cu::Address adopt(int gpu, cu::Context context, std::size_t size) {
  static std::atomic<Lane*> quiet_lanes[kMaxGpus];
  Pool& pool = pool_of(gpu);
  oakum_block block{};
  Lane* lane = quiet_lanes[gpu];
  if (!lane || !pool.try_allocate(block, size, Pool::Route{lane, kQuietKey})) {
    const Context::Scope scope(pool.gpu->context);
    quiet_lanes[gpu] = pool.quiet_route().lane;
    trim_driver_pools(gpu);
    block = pool.allocate_for(size, {kQuietKey, nullptr, nullptr});
  }
  const auto address = reinterpret_cast<cu::Address>(block.ptr);
  remember({address, size, gpu, context, Charge::attribute(gpu, round_up(size, kAlignment)), block});
  return address;
}

cu::Result free_adopted(const Allocation& allocation, bool wait) {
  Gpu& gpu = Gpu::at(allocation.gpu);
  try {
    const Context::Scope scope(gpu.context);
    // Waiting would spoil a capture. The pool can keep the block aside instead, for as long as need be.
    if (wait && gpu.timeline.can_wait()) {
      gpu.context.check(gpu.context.api.CtxSynchronize(), "cuCtxSynchronize");
      Pool::free_quiet(allocation.block);
    } else {
      Pool::share(allocation.block);
      Pool::free(allocation.block);
    }
  } catch (const Error&) {
    remember(allocation);
    throw;
  }
  return cu::kSuccess;
}

}  // namespace oakum::front
