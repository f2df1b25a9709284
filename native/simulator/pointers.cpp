// Questions about an address.
#include <cstring>

#include "contexts.hpp"
#include "memory.hpp"

namespace oakum::sim {
namespace {

// For mapped pages this is the whole reservation, where cuMemGetAddressRange gives one handle's share.
Range range_around(Address start, const Region& region) {
  if (region.kind != Region::kMapping) return {start, region.size};
  auto [first, size] = *--machine().reservations.upper_bound(start);
  return {first, size};
}

// An unknown address gets zeros, and -2 for its GPU.
void describe_pointer(int attribute, void* out, Address address) {
  require(out != nullptr);
  auto put = [out](auto value) { std::memcpy(out, &value, sizeof value); };
  auto* found = region_at(address);
  const Region* region = found != nullptr ? &found->second : nullptr;
  auto is = [region](Region::Kind kind) { return region != nullptr && region->kind == kind; };
  Range range = region != nullptr ? range_around(found->first, *region) : Range{};
  switch (attribute) {
    case kPointerContext:
      return put(region == nullptr || is(Region::kMapping) || is(Region::kOrdered) ? nullptr : region->card);
    case kPointerMemoryType:
      return put(region == nullptr ? 0 : is(Region::kPinned) ? kMemoryTypeHost : kMemoryTypeDevice);
    case kPointerDevicePointer:
      return put(region != nullptr ? address : Address{0});
    case kPointerIsManaged:
      return put(int{is(Region::kManaged)});
    case kPointerDeviceOrdinal:
      return put(region != nullptr ? region->card->index : -2);
    case kPointerIsLegacyCudaIpcCapable:
      return put(int{is(Region::kAllocation)});
    case kPointerRangeStartAddr:
      return put(range.start);
    case kPointerRangeSize:
      return put(range.size);
    case kPointerMempoolHandle:
      return put(region != nullptr ? region->pool : nullptr);
    default:
      throw Refusal{kNotSupported};
  }
}

}  // namespace

DRIVER_FUNCTION(4000, cuPointerGetAttribute, void* value, int attribute, Address address) {
  return call(__func__, [&] {
    require(region_at(address) != nullptr);
    describe_pointer(attribute, value, address);
  });
}

DRIVER_FUNCTION(7000, cuPointerGetAttributes, unsigned count, const int* attributes, void** values,
                Address address) {
  return call(__func__, [&] {
    require(count > 0 && attributes != nullptr && values != nullptr);
    for (unsigned i = 0; i < count; ++i) describe_pointer(attributes[i], values[i], address);
  });
}

// It tells which memory could be shared this way. Nothing opens the handle.
DRIVER_FUNCTION(4010, cuIpcGetMemHandle, void* handle, Address address) {
  return call(__func__, [&] {
    current_card();
    auto* found = region_at(address);
    require(handle != nullptr && found != nullptr && found->second.kind == Region::kAllocation);
    std::memset(handle, 0, kIpcHandleSize);
    std::memcpy(handle, &found->first, sizeof found->first);
  });
}

}  // namespace oakum::sim
