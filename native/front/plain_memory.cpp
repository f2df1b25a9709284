// Hooks for plain, pitched, managed and stream-ordered allocations.
#include "api/presence.hpp"
#include "front/adoption.hpp"

namespace oakum::front {
namespace {

// Large allocations get whole pages. Small ones share a page, and so its unusable remainder.
std::size_t as_the_driver_rounds(std::size_t size) {
  constexpr std::size_t kPage = 2 * kMiB;
  if (size > kMiB) return size > kUnlimited / 2 ? size : round_up(size, kPage);
  return round_down(kPage / (kPage / round_up(size, kAlignment)), kAlignment);
}

template <typename Call>
cu::Result allocate_plain(cu::Address* address, std::size_t size, bool is_managed, Call call) {
  const auto counted = [&] {
    const std::optional<int> gpu = address && size ? current_gpu() : std::nullopt;
    if (!gpu) return call();
    cu::Context context = nullptr;
    NEXT(cuCtxGetCurrent)(&context);
    // The pool works in the primary context, and another one's work would escape its fences.
    if (check_primary_context(*gpu) == context && !is_managed && front_mode() == FrontMode::kAdopt) {
      *address = adopt(*gpu, context, size);
      return cu::kSuccess;
    }
    const auto charge = size > Gpu::at(*gpu).context.total && !Meter::binds_others()
                            ? nullptr
                            : Charge::admit(*gpu, as_the_driver_rounds(size));
    if (!charge && is_managed && !Meter::binds_others())
      stay_for_good("it has had more managed memory than the card holds");
    if (!charge) return Meter::binds_others() ? cu::kOutOfMemory : call();
    const cu::Result result = with_room(*gpu, as_the_driver_rounds(size), call);
    if (result == cu::kOutOfMemory) leave_first_refusal_to_the_caller();
    if (result == cu::kSuccess)
      remember({*address,
                size,
                *gpu,
                context,
                charge,
                {},
                is_managed ? stay_while("it has managed memory") : nullptr});
    return result;
  };
  return hooked(counted, call);
}

template <typename Call>
cu::Result allocate_in_order(cu::Address* address, std::size_t size, MemoryPool pool, cu::Stream stream,
                             Call call) {
  const auto counted = [&] {
    std::optional<int> gpu = gpu_of(pool);
    if (!gpu) gpu = gpu_of(stream);
    if (gpu == OAKUM_CPU) stay_for_good("a library has a pool of host or managed memory");
    if (!address || !size || !gpu || gpu == OAKUM_CPU) return call();
    auto charge = Charge::admit(*gpu, size, true);
    const cu::Result result = charge ? with_room(*gpu, size, call) : cu::kOutOfMemory;
    if (result == cu::kSuccess) remember({*address, size, *gpu, nullptr, charge});
    charge.reset();
    Meter& meter = memory_of(*gpu).meter;
    if (!Meter::binds_others() || meter.limit == kUnlimited) return result;
    if (result == cu::kSuccess && (pool || NEXT(cuDeviceGetMemPool)(&pool, *gpu) == cu::kSuccess))
      watch_driver_pool(*gpu, pool);
    if (const std::size_t uncounted = count_driver_pools(*gpu); uncounted > meter.room())
      trim_driver_pools(*gpu);
    return result;
  };
  return hooked(counted, call);
}

template <typename Call>
cu::Result free_any(cu::Address address, bool waits, Call call) {
  const auto counted = [&] {
    std::optional<Allocation> allocation = take_out(address);
    if (allocation && allocation->is_adopted()) return free_adopted(*allocation, waits);
    const cu::Result result = call();
    if (allocation && result != cu::kSuccess) remember(*allocation);
    if (allocation && !allocation->context) {  // It was stream-ordered, and its pool may keep it.
      allocation->charge.reset();
      count_driver_pools(allocation->gpu);
    }
    return result;
  };
  // Static destructors free after Oakum has stopped. The driver would not know an adopted address.
  return hooked(counted, [&] { return adopted_at(address) ? cu::kSuccess : call(); });
}

}  // namespace

cu::Result cuMemAlloc_v2(cu::Address* address, std::size_t size) {
  return allocate_plain(address, size, false, [&] { return NEXT(cuMemAlloc_v2)(address, size); });
}

cu::Result cuMemAllocPitch_v2(cu::Address* address, std::size_t* pitch, std::size_t width, std::size_t height,
                              unsigned element) {
  std::size_t size = 0;
  const std::size_t row = round_up(width, kAlignment);
  if (!pitch || (element != 4 && element != 8 && element != 16) || __builtin_mul_overflow(row, height, &size))
    size = 0;
  if (size) *pitch = row;  // For an adopted block. Otherwise the driver has its own say.
  return allocate_plain(address, size, false,
                        [&] { return NEXT(cuMemAllocPitch_v2)(address, pitch, width, height, element); });
}

cu::Result cuMemAllocManaged(cu::Address* address, std::size_t size, unsigned flags) {
  return allocate_plain(address, size, true, [&] { return NEXT(cuMemAllocManaged)(address, size, flags); });
}

cu::Result cuMemFree_v2(cu::Address address) {
  return free_any(address, true, [&] { return NEXT(cuMemFree_v2)(address); });
}

cu::Result cuMemAllocAsync(cu::Address* address, std::size_t size, cu::Stream stream) {
  return allocate_in_order(address, size, nullptr, stream,
                           [&] { return NEXT(cuMemAllocAsync)(address, size, stream); });
}

cu::Result cuMemAllocAsync_ptsz(cu::Address* address, std::size_t size, cu::Stream stream) {
  return allocate_in_order(address, size, nullptr, stream,
                           [&] { return NEXT(cuMemAllocAsync_ptsz)(address, size, stream); });
}

cu::Result cuMemAllocFromPoolAsync(cu::Address* address, std::size_t size, MemoryPool pool,
                                   cu::Stream stream) {
  return allocate_in_order(address, size, pool, stream,
                           [&] { return NEXT(cuMemAllocFromPoolAsync)(address, size, pool, stream); });
}

cu::Result cuMemAllocFromPoolAsync_ptsz(cu::Address* address, std::size_t size, MemoryPool pool,
                                        cu::Stream stream) {
  return allocate_in_order(address, size, pool, stream,
                           [&] { return NEXT(cuMemAllocFromPoolAsync_ptsz)(address, size, pool, stream); });
}

cu::Result cuMemFreeAsync(cu::Address address, cu::Stream stream) {
  return free_any(address, false, [&] { return NEXT(cuMemFreeAsync)(address, stream); });
}

cu::Result cuMemFreeAsync_ptsz(cu::Address address, cu::Stream stream) {
  return free_any(address, false, [&] { return NEXT(cuMemFreeAsync_ptsz)(address, stream); });
}

}  // namespace oakum::front
