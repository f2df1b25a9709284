#include "sharing/copy.hpp"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <memory>

#include "core/arithmetic.hpp"
#include "core/error.hpp"
#include "driver/gpu.hpp"

namespace oakum {
namespace {

// One core cannot keep the memory bus busy. Starting a thread costs about as much as copying half a MiB.
constexpr std::size_t kBytesPerThread = 3 * kMiB, kMostThreads = 8;
constexpr std::size_t kSlice = kMiB;

// Slices go to whichever thread is free. A helper that gets a core too late finds none, and nobody waits for
// it.
class SlicedCopy {
 public:
  SlicedCopy(void* to, const void* from, std::size_t size)
      : to_(static_cast<char*>(to)), from_(static_cast<const char*>(from)), size_(size), left_(size) {}

  void work() {
    for (std::size_t at; (at = next_.fetch_add(kSlice)) < size_;) {
      const std::size_t slice = std::min(kSlice, size_ - at);
      std::memcpy(to_ + at, from_ + at, slice);
      if (left_.fetch_sub(slice) == slice) left_.notify_one();
    }
  }

  void wait() const {
    while (const std::size_t left = left_) left_.wait(left);
  }

 private:
  char* const to_;
  const char* const from_;
  const std::size_t size_;
  std::atomic<std::size_t> next_{0}, left_;
};

void* help(void* argument) {
  const std::unique_ptr<std::shared_ptr<SlicedCopy>> copy(
      static_cast<std::shared_ptr<SlicedCopy>*>(argument));
  (*copy)->work();
  return nullptr;
}

// If the process may have no more threads, those that there are do it all.
void start_helpers(const std::shared_ptr<SlicedCopy>& copy, std::size_t most) {
  // Linux often queues a new thread behind its creator, for longer than the whole copy takes.
  cpu_set_t others;
  if (sched_getaffinity(0, sizeof others, &others) != 0) return;
  CPU_CLR(sched_getcpu(), &others);
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
  pthread_attr_setaffinity_np(&attributes, sizeof others, &others);
  for (auto count = std::min<std::size_t>(most, CPU_COUNT(&others)); count > 0; --count) {
    auto* argument = new (std::nothrow) std::shared_ptr(copy);
    pthread_t thread;
    if (argument && pthread_create(&thread, &attributes, help, argument) != 0) delete argument;
  }
  pthread_attr_destroy(&attributes);
}

void copy_on_host(void* to, const void* from, std::size_t size) {
  if (size < 2 * kBytesPerThread) return void(std::memcpy(to, from, size));
  const auto copy = std::make_shared<SlicedCopy>(to, from, size);
  start_helpers(copy, std::min(size / kBytesPerThread, kMostThreads) - 1);
  copy->work();
  copy->wait();
}

}  // namespace

void copy_bytes(Place to, Place from, std::size_t size) {
  if (size == 0) return;
  void* const target = reinterpret_cast<void*>(to.address);
  const void* const source = reinterpret_cast<const void*>(from.address);
  if (to.device == OAKUM_CPU && from.device == OAKUM_CPU) return copy_on_host(target, source, size);

  Context& context = Gpu::at(to.device == OAKUM_CPU ? from.device : to.device).context;
  const Context::Scope scope(context);
  if (to.device == OAKUM_CPU)
    return context.check(context.api.MemcpyDtoH(target, from.address, size), "cuMemcpyDtoH");
  if (from.device == OAKUM_CPU) {
    context.check(context.api.MemcpyHtoD(to.address, source, size), "cuMemcpyHtoD");
  } else {
    context.check(context.api.MemcpyDtoD(to.address, from.address, size), "cuMemcpyDtoD");
  }
  context.check(context.api.StreamSynchronize(nullptr), "cuStreamSynchronize");  // Both return once queued.
}

}  // namespace oakum
