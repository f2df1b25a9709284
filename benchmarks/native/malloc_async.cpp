// cudaMallocAsync on the device's default pool, which is told to keep all that it has.
#include <cuda_runtime_api.h>

#include <cstdint>
#include <stdexcept>

namespace {

void check(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}

class Allocator {
 public:
  struct Block {
    void* ptr;
  };

  static void start() {
    uint64_t threshold = UINT64_MAX;
    check(cudaDeviceGetDefaultMemPool(&pool_, 0));
    check(cudaMemPoolSetAttribute(pool_, cudaMemPoolAttrReleaseThreshold, &threshold));
  }
  static bool reserve(size_t) { return true; }
  static void release() {
    check(cudaDeviceSynchronize());
    check(cudaMemPoolTrimTo(pool_, 0));
  }

  explicit Allocator(void* stream) : stream_(static_cast<cudaStream_t>(stream)) {}

  bool allocate(Block& block, size_t size) {
    const cudaError_t error = cudaMallocAsync(&block.ptr, size, stream_);
    if (error == cudaErrorMemoryAllocation) {
      cudaGetLastError();
      return false;
    }
    check(error);
    return true;
  }
  void free(Block& block) { check(cudaFreeAsync(block.ptr, stream_)); }

 private:
  static inline cudaMemPool_t pool_;
  cudaStream_t stream_;
};

}  // namespace

#include "lane.hpp"
