// As steps.py, with the CUDA runtime alone.
#include <cstdio>

__global__ void advance(int* value) { *value = *value * 3 + 1; }

struct Memory {
  int* value = nullptr;
  ~Memory() { cudaFree(value); }
} memory;

int main() {
  if (cudaMalloc(&memory.value, 64 << 20) || cudaMemset(memory.value, 0, sizeof(int))) return 1;
  for (char line[64]; std::fgets(line, sizeof line, stdin); std::fflush(stdout)) {
    int value = 0;
    advance<<<1, 1>>>(memory.value);
    cudaError_t error = cudaGetLastError();
    if (!error) error = cudaMemcpy(&value, memory.value, sizeof value, cudaMemcpyDefault);
    error ? std::printf("\"%s\"\n", cudaGetErrorString(error)) : std::printf("[%d]\n", value);
  }
}
