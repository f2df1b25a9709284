#include "pool/gpu_backend.hpp"

#include "core/error.hpp"
#include "neighbours/shortage.hpp"

namespace oakum {
namespace {

// The node nearest to the GPU, or node 0 on a machine without NUMA.
cu::AllocationProperties host_pages_near(Context& context) {
  const DriverVisit visit(context.index);
  int node = 0;
  context.api.DeviceGetAttribute(&node, cu::kAttributeHostNumaId, context.device);
  cu::AllocationProperties properties{};
  properties.type = cu::kAllocationTypePinned;
  properties.location = {cu::kLocationTypeHostNuma, std::max(node, 0)};
  return properties;
}

}  // namespace

GpuBackend::GpuBackend(Context& context, Meter& meter) : context_(context), api_(context.api), meter_(meter) {
  const DriverVisit visit(context.index);
  properties_.type = cu::kAllocationTypePinned;
  properties_.location = {cu::kLocationTypeDevice, context.device};
  has_pages = context.attribute(cu::kAttributeVirtualMemoryManagement);
  is_integrated_ = context.attribute(cu::kAttributeIntegrated);
  total = context.total;
  page = 2 * kMiB;
  if (has_pages) {
    context.check(api_.MemGetAllocationGranularity(&page, &properties_, cu::kGranularityMinimum),
                  "cuMemGetAllocationGranularity");
  }
}

bool GpuBackend::fitted(cu::Result result, const char* call) {
  if (result != cu::kOutOfMemory) context_.check(result, call);
  return result == cu::kSuccess;
}

template <typename Call>
bool GpuBackend::metered(std::size_t size, const char* name, Call call) {
  if (!meter_.charge_pool(size)) return false;
  const cu::Result result = take_memory(context_, size, call);
  if (result != cu::kSuccess) meter_.refund_pool(size);
  return fitted(result, name);
}

std::size_t GpuBackend::free_bytes() {
  std::size_t free = 0, whole = 0;
  context_.check(api_.MemGetInfo(&free, &whole), "cuMemGetInfo");
  return free;
}

// Such a GPU uses the host's memory, and its driver counts the file cache as taken.
std::size_t GpuBackend::reclaimable(std::size_t free) {
  return is_integrated_ ? excess(std::min(host_backend()->free_bytes(), total), free) : 0;
}

std::optional<std::uintptr_t> GpuBackend::allocate(std::size_t size) {
  cu::Address address = 0;
  if (!metered(size, "cuMemAlloc", [&] { return api_.MemAlloc(&address, size); })) return {};
  return address;
}

void GpuBackend::free(Range range) {
  context_.check(api_.MemFree(range.address), "cuMemFree");
  meter_.refund_pool(range.size);
}

std::optional<std::uintptr_t> GpuBackend::reserve(std::size_t size) {
  cu::Address address = 0;
  if (!fitted(api_.MemAddressReserve(&address, size, page, 0, 0), "cuMemAddressReserve")) return {};
  return address;
}

void GpuBackend::unreserve(Range range) {
  context_.check(api_.MemAddressFree(range.address, range.size), "cuMemAddressFree");
}

std::optional<Backend::Physical> GpuBackend::create(std::size_t size) {
  cu::Allocation memory = 0;
  if (!metered(size, "cuMemCreate", [&] { return api_.MemCreate(&memory, size, &properties_, 0); }))
    return {};
  return memory;
}

void GpuBackend::release(Physical memory, std::size_t size) {
  context_.check(api_.MemRelease(memory), "cuMemRelease");
  meter_.refund_pool(size);
}

// Page tables take GPU memory too, so either step can run out.
bool GpuBackend::map(Range range, Physical memory) {
  if (!fitted(api_.MemMap(range.address, range.size, 0, memory, 0), "cuMemMap")) return false;
  const cu::AccessDescription access{properties_.location, cu::kAccessReadWrite};
  const cu::Result result = api_.MemSetAccess(range.address, range.size, &access, 1);
  result == cu::kSuccess ? open_to_peers(range) : void(api_.MemUnmap(range.address, range.size));
  return fitted(result, "cuMemSetAccess");
}

// A refusal means that those two GPUs cannot reach each other, which their libraries find out for themselves.
void GpuBackend::open_to_peers(Range range) {
  for (const int peer : peers_) {
    const cu::AccessDescription access{{cu::kLocationTypeDevice, peer}, cu::kAccessReadWrite};
    api_.MemSetAccess(range.address, range.size, &access, 1);
  }
}

void GpuBackend::unmap(Range range) {
  context_.check(api_.MemUnmap(range.address, range.size), "cuMemUnmap");
}

SpillBackend::SpillBackend(Context& context, Meter& meter)
    : GpuBackend(context, meter), host_properties_(host_pages_near(context)) {
  total += host_backend()->total;
}

// CUDA 12.2 added such pages, but only far later an attribute that tells of them. So we make one.
bool SpillBackend::is_possible(Context& context) {
  const DriverVisit visit(context.index);
  int version = 0;
  context.api.DriverGetVersion(&version);
  if (version < 12020) return false;
  const cu::AllocationProperties properties = host_pages_near(context);
  cu::Allocation memory = 0;
  const cu::Result result = context.api.MemCreate(&memory, 2 * kMiB, &properties, 0);
  if (result == cu::kSuccess) context.api.MemRelease(memory);
  // These failures say nothing of host pages.
  return result == cu::kSuccess || result == cu::kOutOfMemory || result == cu::kInvalidContext ||
         result == cu::kContextIsDestroyed || is_fatal(result);
}

std::size_t SpillBackend::shorten(std::size_t size) {
  const std::size_t left = on_gpu();
  return left ? std::min(size, left) : size;
}

std::optional<Backend::Physical> SpillBackend::create(std::size_t size) {
  if (const auto memory = GpuBackend::create(size)) return memory;
  if (on_host + size > budget || size > host_backend()->free_bytes()) return {};
  cu::Allocation memory = 0;
  if (!fitted(api_.MemCreate(&memory, size, &host_properties_, 0), "cuMemCreate of host pages")) return {};
  host_pages_.insert(memory);
  on_host += size;
  return memory;
}

void SpillBackend::release(Physical memory, std::size_t size) {
  if (!host_pages_.contains(memory)) return GpuBackend::release(memory, size);
  context_.check(api_.MemRelease(memory), "cuMemRelease");
  host_pages_.erase(memory);
  on_host -= size;
}

}  // namespace oakum
