#include "memory.hpp"

#include <sys/mman.h>

#include <algorithm>

#include "capture.hpp"
#include "contexts.hpp"
#include "memory_pools.hpp"
#include "work.hpp"

namespace oakum::sim {
namespace {

// The real driver packs small allocations into shared pages, and gives others whole ones.
std::uint64_t footprint(std::size_t size) {
  std::size_t unit = size > kPage / 2 ? kPage : 512;
  return (size + unit - 1) / unit * unit;
}

Address allocate_region(Region::Kind kind, std::size_t size) {
  Card& card = current_card();
  refuse_unsafe_call();
  require(size > 0);
  require(size <= kMaxMemory, kOutOfMemory);
  return add_region({kind, &card, size});
}

Card& owner_of(Region::Kind kind, Address start) {
  auto found = machine().regions.find(start);
  require(found != machine().regions.end() && !found->second.leaving);
  Region::Kind actual = found->second.kind;
  require(kind == Region::kPinned ? actual == kind : actual != Region::kPinned && actual != Region::kMapping);
  return *found->second.card;
}

// Unlike unmapping, freeing waits for the whole context.
void free_region(Region::Kind kind, Address start) {
  if (start == 0) return;
  Card& card = owner_of(kind, start);
  check_current(card, "the memory");
  require_healthy(card);
  refuse_unsafe_call();
  wait_for(all_work(card));
  require_healthy(card);
  owner_of(kind, start);  // Another thread may have freed it during the wait.
  erase_region(start);
  trim_pools(card);
}

}  // namespace

Address add_region(Region region) {
  bool on_card = region.kind == Region::kAllocation;
  if (on_card) charge(*region.card, footprint(region.size));
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | (region.kind == Region::kPinned ? 0 : MAP_NORESERVE);
  void* start = mmap(nullptr, region.size, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (start == MAP_FAILED && on_card) refund(*region.card, footprint(region.size));
  require(start != MAP_FAILED, kOutOfMemory);
  machine().regions.emplace(address_of(start), region);
  return address_of(start);
}

void erase_region(Address start) {
  Region region = machine().regions.at(start);
  check_idle({start, region.size});
  munmap(pointer_to(start), region.size);
  if (region.kind == Region::kAllocation) refund(*region.card, footprint(region.size));
  if (region.kind == Region::kOrdered) return_to_pool(region);
  machine().regions.erase(start);
}

void charge(Card& card, std::uint64_t bytes) {
  require(machine().ledger->charge(card.slot, bytes), kOutOfMemory);
  card.bytes += bytes;
}

void refund(Card& card, std::uint64_t bytes) {
  machine().ledger->refund(card.slot, bytes);
  card.bytes -= bytes;
}

std::pair<const Address, Region>* region_at(Address address) {
  auto& regions = machine().regions;
  auto found = regions.upper_bound(address);
  if (found == regions.begin()) return nullptr;
  --found;
  return address - found->first < found->second.size ? &*found : nullptr;
}

bool can_access(const Card& card, Range range, int access) {
  for (bool first = true; range.size > 0; first = false) {
    auto* found = region_at(range.start);
    if (found == nullptr) return false;
    const auto& [start, region] = *found;
    std::size_t available = start + region.size - range.start;
    // Only mappings join up: two allocations are neighbours by chance.
    if (region.kind != Region::kMapping) return first && range.size <= available;
    if ((region.access[card.index] & access) != access) return false;
    range = {range.start + available, range.size - std::min(range.size, available)};
  }
  return true;
}

void free_regions(Card& card) {
  std::vector<Address> starts;
  for (const auto& [start, region] : machine().regions) {
    if (region.card == &card && region.kind != Region::kMapping && region.kind != Region::kOrdered)
      starts.push_back(start);
  }
  for (Address start : starts) erase_region(start);
}

DRIVER_FUNCTION(3020, cuMemGetInfo_v2, std::size_t* free, std::size_t* total) {
  return call(__func__, [&] {
    std::uint64_t used = machine().ledger->used(current_card().slot);
    std::uint64_t left = config().memory - std::min(used, config().memory);
    give(free, config().integrated ? left / 2 : left);  // The rest plays the file cache, which makes way.
    give(total, config().memory);
  });
}

DRIVER_FUNCTION(3020, cuMemAlloc_v2, Address* address, std::size_t size) {
  return call(__func__, [&] {
    require(address != nullptr);
    *address = allocate_region(Region::kAllocation, size);
  });
}

DRIVER_FUNCTION(3020, cuMemAllocPitch_v2, Address* address, std::size_t* pitch, std::size_t width,
                std::size_t height, unsigned element) {
  return call(__func__, [&] {
    require(address != nullptr && pitch != nullptr && (element == 4 || element == 8 || element == 16));
    require(width > 0 && height > 0);
    require(width <= kMaxMemory && height <= kMaxMemory / width, kOutOfMemory);
    std::size_t row = (width + 511) / 512 * 512;
    *address = allocate_region(Region::kAllocation, row * height);
    *pitch = row;
  });
}

// A real card holds only the pages in use, and evicts them under pressure, so these take none of it.
DRIVER_FUNCTION(6000, cuMemAllocManaged, Address* address, std::size_t size, unsigned flags) {
  return call(__func__, [&] {
    require(address != nullptr && (flags == kMemAttachGlobal || flags == kMemAttachHost));
    *address = allocate_region(Region::kManaged, size);
  });
}

DRIVER_FUNCTION(3020, cuMemFree_v2, Address address) {
  return call(__func__, [&] { free_region(Region::kAllocation, address); });
}

DRIVER_FUNCTION(2020, cuMemHostAlloc, void** pointer, std::size_t size, unsigned flags) {
  return call(__func__, [&] {
    require(pointer != nullptr && flags < 8);
    *pointer = pointer_to(allocate_region(Region::kPinned, size));
  });
}

DRIVER_FUNCTION(3020, cuMemAllocHost_v2, void** pointer, std::size_t size) {
  return call(__func__, [&] {
    require(pointer != nullptr);
    *pointer = pointer_to(allocate_region(Region::kPinned, size));
  });
}

DRIVER_FUNCTION(2000, cuMemFreeHost, void* pointer) {
  return call(__func__, [&] { free_region(Region::kPinned, address_of(pointer)); });
}

DRIVER_FUNCTION(3020, cuMemGetAddressRange_v2, Address* start, std::size_t* size, Address address) {
  return call(__func__, [&] {
    current_card();
    auto* found = region_at(address);
    require(found != nullptr, kNotFound);
    give(start, found->first);
    give(size, found->second.size);
  });
}

}  // namespace oakum::sim
