// Where a pool's memory comes from: a GPU, the host, or the host's page-locked memory.
#pragma once

#include <memory>
#include <optional>

#include "driver/gpu.hpp"
#include "pool/heap.hpp"

namespace oakum {

// Those of a GPU need a Context::Scope. Running out of memory is an empty result; other failures throw.
class Backend {
 public:
  using Physical = std::uint64_t;

  virtual ~Backend() = default;

  virtual std::size_t free_bytes() = 0;
  // What could be had beyond `free`, which free_bytes() gave, at the cost of the system's file cache.
  virtual std::size_t reclaimable(std::size_t /*free*/) { return 0; }
  // What the limit leaves, after everybody who shares it.
  virtual std::size_t headroom() { return SIZE_MAX; }

  virtual std::optional<std::uintptr_t> allocate(std::size_t size) = 0;
  virtual void free(Range range) = 0;
  // For a block that went with its context.
  virtual void forget(std::size_t) {}

  // The rest is only called if `has_pages`. Sizes and addresses are multiples of `page`.
  virtual std::optional<std::uintptr_t> reserve(std::size_t size) = 0;
  virtual void unreserve(Range range) = 0;
  virtual std::optional<Physical> create(std::size_t size) = 0;
  virtual void release(Physical memory, std::size_t size) = 0;
  // How much of `size` the next extent should be.
  virtual std::size_t shorten(std::size_t size) { return size; }
  // If it fails, nothing is mapped.
  [[nodiscard]] virtual bool map(Range range, Physical memory) = 0;
  virtual void unmap(Range range) = 0;
  // Lets another GPU use what is mapped from now on. Returns whether it is new.
  virtual bool add_peer(int) { return false; }
  virtual void open_to_peers(Range) {}

  std::size_t total = 0;
  std::size_t page = 0;
  bool has_pages = true;
};

std::unique_ptr<Backend> host_backend();
std::unique_ptr<Backend> pinned_backend(Context& context);

}  // namespace oakum
