// For each size in bytes that it reads, prints the seconds that one cudaMalloc and cudaFree take.
#include <cuda_runtime_api.h>

#include <chrono>
#include <cstdio>

int main() {
  using Clock = std::chrono::steady_clock;
  if (cudaFree(nullptr) != cudaSuccess) return 1;
  std::puts("null");
  std::fflush(stdout);
  for (std::size_t size; std::scanf("%zu", &size) == 1;) {
    const auto start = Clock::now();
    std::chrono::duration<double> spent{};
    long pairs = 0;
    for (; spent.count() < 0.03; spent = Clock::now() - start, ++pairs) {
      void* block;
      if (cudaMalloc(&block, size) != cudaSuccess || cudaFree(block) != cudaSuccess) return 1;
    }
    std::printf("%g\n", spent.count() / pairs);
    std::fflush(stdout);
  }
}
