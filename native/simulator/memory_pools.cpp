#include "memory_pools.hpp"

#include <algorithm>

#include "contexts.hpp"
#include "memory.hpp"
#include "streams.hpp"

namespace oakum::sim {
namespace {

constexpr std::uint64_t kChunk = 32 << 20;

std::uint64_t whole_chunks(std::uint64_t bytes) { return (bytes + kChunk - 1) / kChunk * kChunk; }

PoolState& pool_of(MemoryPool handle) {
  require(handle != nullptr);
  PoolState& pool = find_live(machine().pools, handle, "pool");
  if (pool.destroyed) misuse("pool %p was destroyed", static_cast<void*>(handle));
  return pool;
}

MemoryPool create_pool(Card& card) {
  require(config().memory_pools, kNotSupported);
  auto handle = machine().new_handle<MemoryPool>();
  machine().pools.emplace(handle, PoolState{&card});
  return handle;
}

MemoryPool default_pool(Device device) {
  Card& card = card_at(device);
  if (card.default_pool == nullptr) card.default_pool = create_pool(card);
  return card.default_pool;
}

MemoryPool current_pool(Device device) {
  MemoryPool chosen = card_at(device).current_pool;
  return chosen != nullptr ? chosen : default_pool(device);
}

// Pools of host memory are not simulated. The first GPU's pool stands in for a managed one.
Device device_at(const Location* location, int type) {
  require(config().driver_version >= 13000, kNotSupported);
  require(location != nullptr);
  if (location->type != kLocationTypeDevice && type == kAllocationTypeManaged) return 0;
  require(location->type == kLocationTypeDevice && type == kAllocationTypePinned, kNotSupported);
  return location->id;
}

void trim(PoolState& pool, std::uint64_t keep) {
  if (keep >= pool.reserved) return;
  std::uint64_t kept = whole_chunks(std::max(keep, pool.used + pool.leaving));
  if (kept >= pool.reserved) return;
  refund(*pool.card, pool.reserved - kept);
  pool.reserved = kept;
}

// A graph's own allocations are not simulated.
StreamState& ordering_stream(Stream handle) {
  StreamState& stream = stream_of(handle);
  require(stream.capture == nullptr, kNotSupported);
  return stream;
}

void allocate_from(MemoryPool handle, Address* address, std::size_t size) {
  PoolState& pool = pool_of(handle);
  require(address != nullptr);
  *address = 0;
  if (size == 0) return;
  require(size <= kMaxMemory, kOutOfMemory);
  if (std::uint64_t needed = whole_chunks(pool.used + pool.leaving + size); needed > pool.reserved) {
    charge(*pool.card, needed - pool.reserved);
    pool.reserved = needed;
  }
  *address = add_region({.kind = Region::kOrdered, .card = pool.card, .size = size, .pool = handle});
  pool.used += size;
  pool.used_high = std::max(pool.used_high, pool.used);
  pool.reserved_high = std::max(pool.reserved_high, pool.reserved);
}

std::uint64_t& figure_of(PoolState& pool, int attribute) {
  switch (attribute) {
    case kPoolReleaseThreshold:
      return pool.threshold;
    case kPoolReservedMemCurrent:
      return pool.reserved;
    case kPoolReservedMemHigh:
      return pool.reserved_high;
    case kPoolUsedMemCurrent:
      return pool.used;
    case kPoolUsedMemHigh:
      return pool.used_high;
    default:
      throw Refusal{kNotSupported};
  }
}

}  // namespace

void return_to_pool(const Region& region) {
  PoolState& pool = machine().pools.at(region.pool);
  (region.leaving ? pool.leaving : pool.used) -= region.size;
  if (pool.destroyed) trim(pool, 0);
}

void trim_pools(const Card& card) {
  for (auto& [handle, pool] : machine().pools) {
    if (pool.card->index == card.index) trim(pool, pool.threshold);
  }
}

DRIVER_FUNCTION(11020, cuDeviceGetDefaultMemPool, MemoryPool* pool, Device device) {
  return call(__func__, [&] {
    require(pool != nullptr);
    *pool = default_pool(device);
  });
}

DRIVER_FUNCTION(11020, cuDeviceGetMemPool, MemoryPool* pool, Device device) {
  return call(__func__, [&] {
    require(pool != nullptr);
    *pool = current_pool(device);
  });
}

DRIVER_FUNCTION(13000, cuMemGetDefaultMemPool, MemoryPool* pool, const Location* location, int type) {
  return call(__func__, [&] {
    require(pool != nullptr);
    *pool = default_pool(device_at(location, type));
  });
}

DRIVER_FUNCTION(13000, cuMemGetMemPool, MemoryPool* pool, const Location* location, int type) {
  return call(__func__, [&] {
    require(pool != nullptr);
    *pool = current_pool(device_at(location, type));
  });
}

DRIVER_FUNCTION(11020, cuDeviceSetMemPool, Device device, MemoryPool pool) {
  return call(__func__, [&] {
    require(pool_of(pool).card == &card_at(device));
    card_at(device).current_pool = pool;
  });
}

// A pool's properties begin as an allocation's do, and the rest does not matter here.
DRIVER_FUNCTION(11020, cuMemPoolCreate, MemoryPool* pool, const AllocationProperties* properties) {
  return call(__func__, [&] {
    require(pool != nullptr && properties != nullptr && properties->type == kAllocationTypePinned);
    require(properties->location.type == kLocationTypeDevice, kNotSupported);
    *pool = create_pool(card_at(properties->location.id));
  });
}

// Its live allocations stay until they are freed.
DRIVER_FUNCTION(11020, cuMemPoolDestroy, MemoryPool handle) {
  return call(__func__, [&] {
    PoolState& pool = pool_of(handle);
    require(handle != pool.card->default_pool);
    if (handle == pool.card->current_pool) pool.card->current_pool = nullptr;
    pool.destroyed = true;
    trim(pool, 0);
  });
}

DRIVER_FUNCTION(11020, cuMemPoolTrimTo, MemoryPool pool, std::size_t keep) {
  return call(__func__, [&] { trim(pool_of(pool), keep); });
}

DRIVER_FUNCTION(11020, cuMemPoolGetAttribute, MemoryPool pool, int attribute, std::uint64_t* value) {
  return call(__func__, [&] {
    require(value != nullptr);
    *value = figure_of(pool_of(pool), attribute);
  });
}

DRIVER_FUNCTION(11020, cuMemPoolSetAttribute, MemoryPool pool, int attribute, const std::uint64_t* value) {
  return call(__func__, [&] {
    require(value != nullptr && attribute != kPoolReservedMemCurrent && attribute != kPoolUsedMemCurrent);
    require(attribute == kPoolReleaseThreshold || *value == 0);
    figure_of(pool_of(pool), attribute) = *value;
  });
}

DRIVER_FUNCTION(11020, cuMemAllocAsync, Address* address, std::size_t size, Stream stream) {
  return call(__func__,
              [&] { allocate_from(current_pool(ordering_stream(stream).card->index), address, size); });
}

DRIVER_FUNCTION(11020, cuMemAllocFromPoolAsync, Address* address, std::size_t size, MemoryPool pool,
                Stream stream) {
  return call(__func__, [&] {
    ordering_stream(stream);
    allocate_from(pool, address, size);
  });
}

// It takes plain allocations too.
DRIVER_FUNCTION(11020, cuMemFreeAsync, Address address, Stream handle) {
  return call(__func__, [&] {
    StreamState& stream = ordering_stream(handle);
    if (address == 0) return;
    auto found = machine().regions.find(address);
    require(found != machine().regions.end() && !found->second.leaving);
    Region& region = found->second;
    require(region.kind == Region::kOrdered || region.kind == Region::kAllocation);
    region.leaving = true;
    if (region.kind == Region::kOrdered) {
      PoolState& pool = machine().pools.at(region.pool);
      pool.used -= region.size;
      pool.leaving += region.size;
    }
    enqueue(stream, {[address] {
              // A plain allocation may have gone with its context meanwhile.
              auto* freed = region_at(address);
              if (freed != nullptr && freed->second.leaving) erase_region(address);
            }});
  });
}

PER_THREAD_FORM(cuMemAllocAsync, (Address * address, std::size_t size, Stream stream),
                (address, size, stream))
PER_THREAD_FORM(cuMemAllocFromPoolAsync,
                (Address * address, std::size_t size, MemoryPool pool, Stream stream),
                (address, size, pool, stream))
PER_THREAD_FORM(cuMemFreeAsync, (Address address, Stream stream), (address, stream))

}  // namespace oakum::sim
