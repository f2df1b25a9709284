#include "driver/gpu.hpp"

#include <pthread.h>

#include <algorithm>

#include "core/error.hpp"
#include "core/text.hpp"

namespace oakum {
namespace {

std::atomic<Gpu*> gpus[kMaxGpus];

const int fork_handler = pthread_atfork(nullptr, nullptr, [] {
  for (Gpu* gpu : gpus) {
    if (gpu) gpu->context.alerts |= Context::kForked;
  }
});

}  // namespace

Gpu* Gpu::if_known(int index) { return index >= 0 && index < kMaxGpus ? gpus[index].load() : nullptr; }

Gpu* Gpu::if_active(int index) {
  if (index < 0 || !driver_started() || index >= std::min(start_driver(), kMaxGpus)) return nullptr;
  Gpu& gpu = at(index);
  return gpu.context.active() ? &gpu : nullptr;
}

Gpu& Gpu::at(int index) {
  if (Gpu* gpu = if_known(index)) return *gpu;
  if (index < 0) refuse("Unknown device ", index, ". A device is a GPU's index, or OAKUM_CPU.");
  int count = 0;
  try {
    count = std::min(start_driver(), kMaxGpus);
  } catch (const Error& error) {
    fail(error.status, index, device_name(index), " cannot be used. ", error.what());
  }
  if (index >= count) {
    fail(OAKUM_NO_DEVICE, index, device_name(index), " cannot be used: the driver sees ", count,
         count == 1 ? " GPU" : " GPUs", ". Check CUDA_VISIBLE_DEVICES.");
  }
  auto made = std::make_unique<Gpu>(index);
  const std::lock_guard lock(registry_mutex());
  if (!gpus[index]) gpus[index] = made.release();
  return *gpus[index];
}

void Gpu::expect_capture() {
  const Context::Scope scope(context);
  timeline
      .poll();  // The last chance for a fence, without which the capture could use nothing that is cached.
  captures.expect();
}

void Gpu::note_capture(void* stream) {
  const Context::Scope scope(context);
  captures.identify(static_cast<cu::Stream>(stream));
}

void Gpu::finish_work(const char* purpose) {
  const Context::Scope scope(context);
  if (!timeline.wait(timeline.now())) {
    fail(OAKUM_IN_USE, context.index, "Cannot ", purpose, " while a CUDA graph is being captured on ",
         device_name(context.index), ". End the capture first.");
  }
}

}  // namespace oakum
