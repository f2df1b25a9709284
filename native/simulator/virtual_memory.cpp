// Virtual memory management. Physical memory is a stretch of a sparse file, and mapping it is mmap, so a
// page that is unmapped or read-only faults on the host just as it would on a GPU.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "contexts.hpp"
#include "memory.hpp"
#include "work.hpp"

namespace oakum::sim {
namespace {

constexpr int kReservationFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

void check_system(bool succeeded, const char* action) {
  if (!succeeded) die("%s: cannot %s: %s.", this_thread().function, action, std::strerror(errno));
}

bool whole_pages(std::size_t size) { return size > 0 && size % kPage == 0; }

void require_virtual_memory() { require(config().virtual_memory, kNotSupported); }

bool is_host(const Location& location) { return location.type == kLocationTypeHostNuma; }

// The machine has one NUMA node. Its pages go under the caller's GPU, but take none of that card.
Card& card_in(const Location& location) {
  require(location.type > 0);
  if (is_host(location)) {
    require(location.id == 0 && config().has_host_pages());
    return card_at(current_or_null() != nullptr ? current_or_null()->index : 0);
  }
  require(location.type == kLocationTypeDevice, kNotSupported);
  return card_at(location.id);
}

Card& card_for(const AllocationProperties* properties) {
  require_virtual_memory();
  require(properties != nullptr && properties->type == kAllocationTypePinned);
  require((properties->handle_types & ~kHandleTypePosixFileDescriptor) == 0, kNotSupported);
  return card_in(properties->location);
}

Allocation retain_handle(const std::shared_ptr<Physical>& physical) {
  ++physical->references;
  machine().allocations.emplace(physical->handle, physical);
  return physical->handle;
}

Allocation add_allocation(Card& card, std::size_t size, std::optional<std::size_t> row,
                          bool on_host = false) {
  auto physical = std::make_shared<Physical>(card, size, row, on_host);
  physical->handle = address_of(machine().new_handle<void*>());
  return retain_handle(physical);
}

const std::shared_ptr<Physical>& physical_of(Allocation handle) {
  require(handle != 0);
  auto found = machine().allocations.find(handle);
  if (found == machine().allocations.end()) misuse("allocation %#llx was released, or never existed", handle);
  require_healthy(found->second->card);
  return found->second;
}

bool is_reserved(Range range) {
  auto found = machine().reservations.upper_bound(range.start);
  if (found == machine().reservations.begin()) return false;
  auto [start, size] = *--found;
  return range.size <= size && range.start - start <= size - range.size;
}

bool is_unmapped(Range range) {
  auto next = machine().regions.lower_bound(range.start);
  bool runs_into_next = next != machine().regions.end() && next->first - range.start < range.size;
  return !runs_into_next && region_at(range.start) == nullptr;
}

// The mappings that make up `range` exactly, with no gap and none cut.
std::vector<Region*> mappings_in(Range range) {
  require(whole_pages(range.size));
  std::vector<Region*> mappings;
  while (range.size > 0) {
    auto found = machine().regions.find(range.start);
    require(found != machine().regions.end());
    Region& region = found->second;
    require(region.kind == Region::kMapping && region.size <= range.size);
    require_healthy(*region.card);
    mappings.push_back(&region);
    range = {range.start + region.size, range.size - region.size};
  }
  return mappings;
}

// The host has one page table for all GPUs, so it allows whatever any of them may do.
void protect(Address start, const Region& mapping) {
  int widest = *std::max_element(mapping.access.begin(), mapping.access.end());
  int protection = widest == kAccessReadWrite ? PROT_READ | PROT_WRITE
                   : widest == kAccessRead    ? PROT_READ
                                              : 0;
  check_system(mprotect(pointer_to(start), mapping.size, protection) == 0, "protect pages");
}

}  // namespace

Physical::Physical(Card& owner, std::size_t bytes, std::optional<std::size_t> ledger_row, bool in_host_memory)
    : card(owner), size(bytes), row(ledger_row), on_host(in_host_memory) {
  Machine& m = machine();
  ++card.physical;
  if (on_host) m.host_page_bytes += size;
  if (row) {
    card.bytes += size;
    file = m.ledger->descriptor();
    offset = Ledger::contents(*row);
    return;
  }
  if (m.pages_file < 0) m.pages_file = memfd_create("oakum-simulator-pages", MFD_CLOEXEC);
  file = m.pages_file;
  offset = m.pages_end;
  m.pages_end += size;
  check_system(file >= 0 && ftruncate(file, m.pages_end) == 0, "grow the file of pages");
}

Physical::~Physical() {
  --card.physical;
  if (row) {
    card.bytes -= size;
    machine().ledger->drop_shareable(*row);
    return;
  }
  check_system(fallocate(file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, size) == 0, "free pages");
  if (on_host) {
    machine().host_page_bytes -= size;
  } else {
    refund(card, size);
  }
}

DRIVER_FUNCTION(10020, cuMemGetAllocationGranularity, std::size_t* granularity,
                const AllocationProperties* properties, int option) {
  return call(__func__, [&] {
    card_for(properties);
    require(granularity != nullptr && (option == kGranularityMinimum || option == kGranularityRecommended));
    *granularity = kPage;
  });
}

DRIVER_FUNCTION(10020, cuMemAddressReserve, Address* address, std::size_t size, std::size_t alignment,
                Address, unsigned long long flags) {
  return call(__func__, [&] {
    require_virtual_memory();
    require(address != nullptr && whole_pages(size) && (alignment & (alignment - 1)) == 0 && flags == 0);
    alignment = std::max(alignment, kPage);
    require(size + alignment > size, kOutOfMemory);
    require(size <= config().memory || !(config().wsl || config().integrated), kOutOfMemory);
    void* padded = mmap(nullptr, size + alignment, PROT_NONE, kReservationFlags, -1, 0);
    require(padded != MAP_FAILED, kOutOfMemory);
    std::size_t lead = -address_of(padded) & (alignment - 1);
    *address = address_of(padded) + lead;
    if (lead > 0) munmap(padded, lead);
    munmap(pointer_to(*address + size), alignment - lead);
    machine().reservations.emplace(*address, size);
  });
}

DRIVER_FUNCTION(10020, cuMemAddressFree, Address address, std::size_t size) {
  return call(__func__, [&] {
    auto found = machine().reservations.find(address);
    require(found != machine().reservations.end() && found->second == size && is_unmapped({address, size}));
    munmap(pointer_to(address), size);
    machine().reservations.erase(found);
  });
}

DRIVER_FUNCTION(10020, cuMemCreate, Allocation* handle, std::size_t size,
                const AllocationProperties* properties, unsigned long long flags) {
  return call(__func__, [&] {
    Card& card = card_for(properties);
    require(handle != nullptr && whole_pages(size) && flags == 0);
    require_healthy(card);
    std::optional<std::size_t> row;
    if (is_host(properties->location)) {
      require(properties->handle_types == 0, kNotSupported);
      require(size <= kMaxMemory, kOutOfMemory);
    } else if (properties->handle_types == kHandleTypePosixFileDescriptor) {
      row = machine().ledger->create_shareable(card.slot, size);
      require(row.has_value(), kOutOfMemory);
    } else {
      charge(card, size);
    }
    *handle = add_allocation(card, size, row, is_host(properties->location));
  });
}

DRIVER_FUNCTION(10020, cuMemRelease, Allocation handle) {
  return call(__func__, [&] {
    if (--physical_of(handle)->references == 0) machine().allocations.erase(handle);
  });
}

DRIVER_FUNCTION(11000, cuMemRetainAllocationHandle, Allocation* handle, void* address) {
  return call(__func__, [&] {
    auto* found = region_at(address_of(address));
    require(handle != nullptr && found != nullptr && found->second.kind == Region::kMapping);
    *handle = retain_handle(found->second.physical);
  });
}

DRIVER_FUNCTION(10020, cuMemGetAllocationPropertiesFromHandle, AllocationProperties* properties,
                Allocation handle) {
  return call(__func__, [&] {
    const Physical& physical = *physical_of(handle);
    require(properties != nullptr);
    *properties = {};
    properties->type = kAllocationTypePinned;
    properties->handle_types = physical.row ? kHandleTypePosixFileDescriptor : 0;
    properties->location.type = physical.on_host ? kLocationTypeHostNuma : kLocationTypeDevice;
    properties->location.id = physical.on_host ? 0 : physical.card.index;
  });
}

DRIVER_FUNCTION(10020, cuMemMap, Address address, std::size_t size, std::size_t offset, Allocation handle,
                unsigned long long flags) {
  return call(__func__, [&] {
    const std::shared_ptr<Physical>& physical = physical_of(handle);
    require(whole_pages(size) && address % kPage == 0 && flags == 0);
    require(offset == 0 && size == physical->size, kNotSupported);
    require(is_reserved({address, size}) && is_unmapped({address, size}));
    void* start =
        mmap(pointer_to(address), size, PROT_NONE, MAP_SHARED | MAP_FIXED, physical->file, physical->offset);
    check_system(start != MAP_FAILED, "map pages");
    // A forked child must not keep the ledger's locks alive through a mapping of it.
    if (physical->row) check_system(madvise(start, size, MADV_DONTFORK) == 0, "keep pages from children");
    machine().regions.emplace(address, Region{Region::kMapping, &physical->card, size, physical});
  });
}

DRIVER_FUNCTION(10020, cuMemUnmap, Address address, std::size_t size) {
  return call(__func__, [&] {
    mappings_in({address, size});
    check_idle({address, size});
    void* start = mmap(pointer_to(address), size, PROT_NONE, kReservationFlags | MAP_FIXED, -1, 0);
    check_system(start != MAP_FAILED, "unmap pages");
    auto& regions = machine().regions;
    regions.erase(regions.lower_bound(address), regions.lower_bound(address + size));
  });
}

DRIVER_FUNCTION(10020, cuMemSetAccess, Address address, std::size_t size,
                const AccessDescription* descriptions, std::size_t count) {
  return call(__func__, [&] {
    require(descriptions != nullptr && count > 0);
    std::vector<Region*> mappings = mappings_in({address, size});
    for (std::size_t i = 0; i < count; ++i) {
      int access = descriptions[i].flags;
      card_in(descriptions[i].location);
      for (Region* mapping : mappings) {
        require(mapping->physical->on_host || !is_host(descriptions[i].location), kNotSupported);
      }
      require(access == kAccessNone || access == kAccessRead || access == kAccessReadWrite);
    }
    for (Region* mapping : mappings) {
      for (std::size_t i = 0; i < count; ++i) {
        const Location& location = descriptions[i].location;
        unsigned char& access = mapping->access[is_host(location) ? kMaxGpus : location.id];
        if (descriptions[i].flags < access) check_idle({address, mapping->size});
        access = static_cast<unsigned char>(descriptions[i].flags);
      }
      protect(address, *mapping);
      address += mapping->size;
    }
  });
}

DRIVER_FUNCTION(10020, cuMemExportToShareableHandle, int* descriptor, Allocation handle, int type,
                unsigned long long flags) {
  return call(__func__, [&] {
    std::optional<std::size_t> row = physical_of(handle)->row;
    require(descriptor != nullptr && type == kHandleTypePosixFileDescriptor && flags == 0 && row.has_value());
    require(!config().wsl, kNotSupported);
    int exported = machine().ledger->export_shareable(*row);
    require(exported >= 0, kOperatingSystem);
    *descriptor = exported;
  });
}

DRIVER_FUNCTION(10020, cuMemImportFromShareableHandle, Allocation* handle, void* descriptor, int type) {
  return call(__func__, [&] {
    Ledger& ledger = *machine().ledger;
    require_virtual_memory();
    require(handle != nullptr && type == kHandleTypePosixFileDescriptor);
    std::optional<std::size_t> row = ledger.import_shareable(static_cast<int>(address_of(descriptor)));
    require(row.has_value());
    Ledger::Row shared = ledger.rows()[*row];
    for (Card& card : machine().cards) {
      if (card.slot != shared.slot) continue;
      *handle = add_allocation(card, shared.bytes, row);
      machine().allocations[*handle]->is_imported = true;
      return;
    }
    ledger.drop_shareable(*row);
    throw Refusal{kInvalidDevice};
  });
}

}  // namespace oakum::sim
