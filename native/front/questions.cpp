// Hooks that answer questions: how much memory there is, and what an adopted address is.
#include <cstdlib>
#include <cstring>

#include "core/notices.hpp"
#include "front/allocations.hpp"
#include "pool/runs.hpp"

namespace oakum::front {
namespace {

constexpr int kPointerContext = 1, kPointerRangeStart = 11, kPointerRangeSize = 12;

// The driver knows the pool's extents and reservations, but not its blocks.
bool answer_for(const Allocation& allocation, int attribute, void* answer) {
  if (attribute == kPointerContext)
    return std::memcpy(answer, &allocation.context, sizeof allocation.context);
  if (attribute == kPointerRangeStart)
    return std::memcpy(answer, &allocation.address, sizeof allocation.address);
  if (attribute == kPointerRangeSize) return std::memcpy(answer, &allocation.size, sizeof allocation.size);
  return false;
}

std::size_t shown_limit(const Meter& meter) { return meter.shown_limit ? meter.shown_limit : meter.limit; }

// Such a segment gets addresses for the card's total, once, and PyTorch crashes if it grows past them.
bool wants_expandable_segments() {
  for (const char* variable : {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"}) {
    const char* given = std::getenv(variable);
    std::string options = tidied(given ? given : "");
    std::erase(options, ' ');
    if (options.find("expandable_segments:true") != std::string::npos) return true;
  }
  return false;
}

template <typename Call, typename Clamp>
cu::Result clamped(Call call, Clamp clamp) {
  return followed(call, [&] {
    if (Meter::binds_others()) clamp();
  });
}

}  // namespace

cu::Result cuMemGetInfo_v2(std::size_t* free, std::size_t* total) {
  return clamped([&] { return NEXT(cuMemGetInfo_v2)(free, total); },
                 [&] {
                   const std::optional<int> gpu = current_gpu();
                   if (!gpu) return;
                   check_primary_context(*gpu);
                   GpuMemory& memory = memory_of(*gpu);
                   const std::size_t limit = shown_limit(memory.meter), lent = memory.meter.limit_for_free;
                   const std::size_t uncounted = count_driver_pools(*gpu);
                   const std::size_t room =
                       excess(lent ? memory.meter.room_under(lent) : memory.meter.room(), uncounted);
                   // The pool's cache is as good as free, since asking for it gets it.
                   if (free) *free = std::min(std::min(*free, room) + memory.pool.figures().cached, limit);
                   if (total) *total = std::min(*total, limit);
                 });
}

cu::Result cuDeviceTotalMem_v2(std::size_t* total, cu::Device device) {
  return clamped([&] { return NEXT(cuDeviceTotalMem_v2)(total, device); },
                 [&] {
                   Meter& meter = memory_of(device).meter;
                   const bool may_rise = !meter.shown_limit && wants_expandable_segments();
                   *total = std::min(*total, may_rise ? limit_in_runs({}, *total).value_or(kUnlimited)
                                                      : shown_limit(meter));
                   meter.least_total_shown = std::min<std::size_t>(meter.least_total_shown, *total);
                 });
}

cu::Result cuMemGetAddressRange_v2(cu::Address* start, std::size_t* size, cu::Address address) {
  const std::optional<Allocation> allocation = adopted_at(address);
  if (!allocation) return NEXT(cuMemGetAddressRange_v2)(start, size, address);
  if (start) *start = allocation->address;
  if (size) *size = allocation->size;
  return cu::kSuccess;
}

cu::Result cuPointerGetAttribute(void* answer, int attribute, cu::Address address) {
  const std::optional<Allocation> allocation = answer ? adopted_at(address) : std::nullopt;
  if (allocation && answer_for(*allocation, attribute, answer)) return cu::kSuccess;
  return NEXT(cuPointerGetAttribute)(answer, attribute, address);
}

cu::Result cuPointerGetAttributes(unsigned count, int* attributes, void** answers, cu::Address address) {
  const cu::Result result = NEXT(cuPointerGetAttributes)(count, attributes, answers, address);
  if (const std::optional<Allocation> allocation =
          result == cu::kSuccess ? adopted_at(address) : std::nullopt) {
    for (unsigned at = 0; at < count; ++at) answer_for(*allocation, attributes[at], answers[at]);
  }
  return result;
}

cu::Result cuIpcGetMemHandle(void* handle, cu::Address address) {
  const std::optional<Allocation> allocation = adopted_at(address);
  if (!allocation) return NEXT(cuIpcGetMemHandle)(handle, address);
  post_notice("ipc_refused", allocation->gpu, allocation->size,
              "A library tried to share GPU memory with another process by legacy IPC, which adopted memory "
              "does not allow. Run it without adopt and spill.");
  return cu::kInvalidValue;
}

}  // namespace oakum::front
