// PyTorch's caching allocator, from libc10_cuda alone: loading the rest of PyTorch takes seconds.
// EXPANDABLE says which kind of segment the environment is meant to have chosen.
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAFunctions.h>

#include <stdexcept>

// Exported by the library, but in none of its headers.
namespace c10::cuda::_internal {
void setHasPrimaryContext(bool (*hook)(DeviceIndex));
}

namespace {

namespace caching = c10::cuda::CUDACachingAllocator;

class Allocator {
 public:
  struct Block {
    void* ptr;
  };

  static void start() {
    // ATen normally supplies this hook, and device guards abort without it.
    c10::cuda::_internal::setHasPrimaryContext([](c10::DeviceIndex index) { return index == 0; });
    caching::init(c10::cuda::device_count_ensure_non_zero());
    void* probe = caching::raw_alloc_with_stream(1, nullptr);
    const bool expandable = caching::snapshot().segments.at(0).is_expandable;
    caching::raw_delete(probe);
    release();
    if (expandable != EXPANDABLE) throw std::runtime_error("PyTorch ignored its expandable_segments setting");
  }
  static bool reserve(size_t) { return true; }
  static void release() { caching::emptyCache(); }

  explicit Allocator(void* stream) : stream_(static_cast<cudaStream_t>(stream)) {}

  bool allocate(Block& block, size_t size) {
    try {
      block.ptr = caching::raw_alloc_with_stream(size, stream_);
      return true;
    } catch (const c10::OutOfMemoryError&) {
      return false;
    }
  }
  void free(Block& block) { caching::raw_delete(block.ptr); }

 private:
  cudaStream_t stream_;
};

}  // namespace

#include "lane.hpp"
