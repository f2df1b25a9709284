// patterns OPERATIONS [careless]: kernels on 8 streams write and check patterns in blocks that pass between
// threads and streams, in a pool that is too small for them all. Prints what it did and the wrong words.
// "careless" leaves out oakum_record_stream, to show that the check can fail.
#include <oakum.h>

#include <atomic>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <mutex>
#include <random>
#include <thread>
#include <vector>

__device__ unsigned long long wrong_words;

__global__ void write_pattern(unsigned* words, size_t count, unsigned tag) {
  for (size_t at = blockIdx.x * blockDim.x + threadIdx.x; at < count; at += gridDim.x * blockDim.x) {
    words[at] = tag + at;
  }
}

__global__ void check_pattern(const unsigned* words, size_t count, unsigned tag) {
  unsigned wrong = 0;
  for (size_t at = blockIdx.x * blockDim.x + threadIdx.x; at < count; at += gridDim.x * blockDim.x) {
    wrong += words[at] != unsigned(tag + at);
  }
  if (wrong) atomicAdd(&wrong_words, wrong);
}

__global__ void lag(long long cycles) {
  for (const long long start = clock64(); clock64() - start < cycles;) {
  }
}

struct Item {
  oakum_block block;
  size_t count;
  unsigned tag;
  cudaEvent_t written;  // Null if the receiver only has to free it.
};

std::mutex mutex;
std::deque<Item> passed;
std::atomic<long> operations, refusals, handovers;
bool careless;

void require(bool holds) {
  if (holds) return;
  std::fprintf(stderr, "%s\n%s\n", oakum_last_error(), cudaGetErrorString(cudaGetLastError()));
  std::_Exit(1);
}

struct Worker {
  std::mt19937 random;
  cudaStream_t stream{};
  std::vector<Item> own;

  bool one_in(unsigned odds) { return random() % odds == 0; }
  void verify(const Item& item) {
    check_pattern<<<32, 256, 0, stream>>>(static_cast<unsigned*>(item.block.ptr), item.count, item.tag);
  }
  void release(const Item& item) {
    require(oakum_free(&item.block) == OAKUM_OK);
    ++operations;
  }

  bool allocate() {
    const double exponent = std::uniform_real_distribution<>(4, one_in(8) ? 22 : 17)(random);
    Item item{{}, size_t(std::exp2(exponent)), unsigned(random()), nullptr};
    const oakum_status status = oakum_allocate(&item.block, item.count * 4, stream);
    if (status == OAKUM_OUT_OF_MEMORY) return ++refusals, false;
    require(status == OAKUM_OK);
    ++operations;
    write_pattern<<<32, 256, 0, stream>>>(static_cast<unsigned*>(item.block.ptr), item.count, item.tag);
    own.push_back(item);
    return true;
  }

  void let_go() {
    std::swap(own[random() % own.size()], own.back());
    Item item = own.back();
    own.pop_back();
    if (one_in(4)) {
      require(!cudaEventCreateWithFlags(&item.written, cudaEventDisableTiming) &&
              !cudaEventRecord(item.written, stream));
    } else {
      verify(item);
      if (!one_in(4)) return release(item);
    }
    const std::lock_guard lock(mutex);
    passed.push_back(item);
  }

  bool receive() {
    std::unique_lock lock(mutex);
    if (passed.size() <= (own.empty() ? 0 : 4)) return false;
    const Item item = passed.front();
    passed.pop_front();
    lock.unlock();
    if (item.written) {
      require(!cudaStreamWaitEvent(stream, item.written) && !cudaEventDestroy(item.written));
      if (!careless) require(oakum_record_stream(&item.block, stream) == OAKUM_OK);
      verify(item);
    }
    ++handovers;
    release(item);
    return true;
  }

  void run(long total) {
    require(oakum_set_device(0) == OAKUM_OK);
    while (operations < total) {
      require(!cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
      for (int step = 0; step < 3000 && operations < total; ++step) {
        if (one_in(100)) lag<<<1, 1, 0, stream>>>(1'000'000);
        if (one_in(5000)) require(oakum_empty_cache(0, nullptr) == OAKUM_OK);
        if ((!allocate() || own.size() > 48) && !own.empty()) let_go();
        receive();
      }
      while (!own.empty()) let_go();
      while (receive()) {
      }
      require(!cudaStreamDestroy(stream));  // With its work still queued.
    }
  }
};

int main(int count, char** arguments) {
  careless = count > 2;
  require(oakum_configure(0, "limit", careless ? nullptr : "160MiB") == OAKUM_OK);
  std::vector<std::thread> threads;
  for (unsigned seed = 0; seed < 8; ++seed) {
    threads.emplace_back([=] { Worker{std::mt19937(seed)}.run(std::atol(arguments[1])); });
  }
  for (std::thread& thread : threads) thread.join();

  unsigned long long wrong = 0;
  oakum_memory memory;
  require(!cudaDeviceSynchronize() && !cudaMemcpyFromSymbol(&wrong, wrong_words, sizeof wrong));
  require(oakum_empty_cache(0, nullptr) == OAKUM_OK && oakum_get_memory(0, &memory) == OAKUM_OK);
  std::printf(
      "{\"operations\": %ld, \"handovers\": %ld, \"refusals\": %ld, \"wrong\": %llu, \"held\": %zu}\n",
      operations.load(), handovers.load(), refusals.load(), wrong, memory.used + memory.cached);
}
