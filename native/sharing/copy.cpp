#include "sharing/copy.hpp"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <system_error>
#include <thread>
#include <vector>

#include "core/arithmetic.hpp"
#include "core/error.hpp"
#include "driver/gpu.hpp"

namespace oakum {
namespace {

// One core cannot keep the memory bus busy. Starting a thread costs about as much as copying half a MiB.
constexpr std::size_t kBytesPerThread = 4 * kMiB, kMostThreads = 4;
constexpr std::size_t kSlice = kMiB;

std::size_t usable_cores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : kMostThreads;
}

void copy_on_host(void* to, const void* from, std::size_t size) {
  if (size < 2 * kBytesPerThread) return void(std::memcpy(to, from, size));
  // Slices go to whichever thread is free, so one that is slow to get a core holds nothing up.
  std::atomic<std::size_t> next{0};
  const auto copy_slices = [&] {
    for (std::size_t at; (at = next.fetch_add(kSlice)) < size;) {
      std::memcpy(static_cast<char*>(to) + at, static_cast<const char*>(from) + at,
                  std::min(kSlice, size - at));
    }
  };
  const std::size_t threads = std::min({size / kBytesPerThread, kMostThreads, usable_cores()});
  std::vector<std::jthread> helpers;
  try {
    while (helpers.size() + 1 < threads) helpers.emplace_back(copy_slices);
  } catch (const std::system_error&) {
    // The process may have no more threads. Those that there are do it all.
  }
  copy_slices();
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
