// RMM's pool, or with ARENA its arena, over one block of all the free memory: that fragments least.
#include <optional>
#include <rmm/error.hpp>
#include <rmm/mr/arena_memory_resource.hpp>
#include <rmm/mr/cuda_memory_resource.hpp>
#include <rmm/mr/pool_memory_resource.hpp>

namespace {

class Allocator {
 public:
  struct Block {
    void* ptr;
    size_t size;
  };

  static void start() {}
  static bool reserve(size_t free_bytes) {
    // The driver keeps back a few of the pages that it reports as free.
    for (size_t size = free_bytes / kPage * kPage; size > 0; size -= kPage) {
      try {
#if ARENA
        resource_.emplace(rmm::mr::cuda_memory_resource{}, size);
#else
        resource_.emplace(rmm::mr::cuda_memory_resource{}, size, size);
#endif
        return true;
      } catch (const rmm::out_of_memory&) {
        // The pool reports every upstream error so. One that persists has another cause.
        if (free_bytes - size > kMostKeptBack) throw;
      }
    }
    return false;
  }
  static void release() { resource_.reset(); }

  explicit Allocator(void* stream) : stream_(static_cast<cudaStream_t>(stream)) {}

  bool allocate(Block& block, size_t size) {
    try {
      block = {resource_->allocate(stream_, size, rmm::CUDA_ALLOCATION_ALIGNMENT), size};
      return true;
    } catch (const rmm::out_of_memory&) {
      return false;
    }
  }
  void free(Block& block) {
    resource_->deallocate(stream_, block.ptr, block.size, rmm::CUDA_ALLOCATION_ALIGNMENT);
  }

 private:
  static constexpr size_t kPage = size_t{2} << 20;
  static constexpr size_t kMostKeptBack = 256 * kPage;
#if ARENA
  static inline std::optional<rmm::mr::arena_memory_resource> resource_;
#else
  static inline std::optional<rmm::mr::pool_memory_resource> resource_;
#endif
  cuda::stream_ref stream_;
};

}  // namespace

#include "lane.hpp"
