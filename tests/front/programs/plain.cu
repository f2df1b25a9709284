// Goes through the steps of stages.py with the CUDA runtime alone.
#include <cstdio>
#include <cstdlib>
#include <vector>

namespace {

constexpr int kCount = 1 << 20;
constexpr size_t kChunk = 128 << 20;

void check(cudaError_t error, int line) {
  if (error == cudaSuccess) return;
  std::fprintf(stderr, "Line %d: %s\n", line, cudaGetErrorName(error));
  std::exit(1);
}
#define CHECK(call) check(call, __LINE__)

__global__ void count_up(int* values, int step) {
  int place = blockIdx.x * blockDim.x + threadIdx.x;
  values[place] = place % 1000 * step;
}

long long sum_in(void* memory, int step) {
  std::vector<int> values(kCount);
  count_up<<<kCount / 256, 256>>>(static_cast<int*>(memory), step);
  CHECK(cudaMemcpy(values.data(), memory, kCount * sizeof(int), cudaMemcpyDefault));
  long long sum = 0;
  for (int value : values) sum += value;
  return sum;
}

void pause_for_readings() {
  std::fflush(stdout);
  if (std::getchar() == EOF) std::exit(0);
}

}  // namespace

int main() {
  void *plain, *pitched, *managed, *ordered;
  size_t pitch;
  CHECK(cudaMalloc(&plain, kCount * sizeof(int)));
  long long before_reset = sum_in(plain, 1);
  CHECK(cudaDeviceReset());

  CHECK(cudaMalloc(&plain, kCount * sizeof(int)));
  CHECK(cudaMallocPitch(&pitched, &pitch, 4000, 1100));
  CHECK(cudaMallocManaged(&managed, kCount * sizeof(int)));
  CHECK(cudaMallocAsync(&ordered, kCount * sizeof(int), nullptr));
  cudaPointerAttributes about;
  CHECK(cudaPointerGetAttributes(&about, static_cast<char*>(plain) + 100));
  std::printf("{\"results\": [%lld, %lld, %lld, %lld, %lld, %zu, %d, %d]}\n", before_reset, sum_in(plain, 2),
              sum_in(pitched, 3), sum_in(managed, 4), sum_in(ordered, 5), pitch, about.type, about.device);
  for (void* memory : {plain, pitched, managed}) CHECK(cudaFree(memory));
  CHECK(cudaFreeAsync(ordered, nullptr));
  CHECK(cudaDeviceSynchronize());
  pause_for_readings();

  std::vector<void*> kept;
  cudaError_t error = cudaSuccess;
  while (kept.size() < 24 && (error = cudaMalloc(&plain, kChunk)) == cudaSuccess) kept.push_back(plain);
  std::printf("{\"held\": %zu, \"error\": \"%s\"}\n", kept.size() * kChunk, cudaGetErrorName(error));
  pause_for_readings();

  for (void* memory : kept) CHECK(cudaFree(memory));
  std::puts("{}");
  pause_for_readings();
}
