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

  virtual std::optional<std::uintptr_t> allocate(std::size_t size) = 0;
  virtual void free(std::uintptr_t address) = 0;

  // The rest is only called if `has_pages`. Sizes and addresses are multiples of `page`.
  virtual std::optional<std::uintptr_t> reserve(std::size_t size) = 0;
  virtual void unreserve(Range range) = 0;
  virtual std::optional<Physical> create(std::size_t size) = 0;
  virtual void release(Physical memory) = 0;
  // If it fails, nothing is mapped.
  [[nodiscard]] virtual bool map(Range range, Physical memory) = 0;
  virtual void unmap(Range range) = 0;

  std::size_t total = 0;
  std::size_t page = 0;
  bool has_pages = true;
};

std::unique_ptr<Backend> gpu_backend(Context& context);
std::unique_ptr<Backend> host_backend();
std::unique_ptr<Backend> pinned_backend(Context& context);

}  // namespace oakum
