// A lock for sections of a few dozen instructions, which one thread nearly always has to itself.
#pragma once

#include <atomic>
#include <chrono>
#include <thread>

namespace oakum {

class SpinLock {
 public:
  void lock() {
    if (taken_.exchange(true, std::memory_order_acquire)) [[unlikely]] {
      contend();
    }
  }

  // A plain store, where a mutex needs a second atomic exchange to look for sleepers.
  void unlock() { taken_.store(false, std::memory_order_release); }

 private:
  [[gnu::noinline]] void contend() {
    for (int tries = 0; taken_.load(std::memory_order_relaxed) || taken_.exchange(true); ++tries) {
      if (tries > 2000) {  // The holder has lost its core, and may have a lower priority than we do.
        std::this_thread::sleep_for(std::chrono::microseconds(50));
      } else if (tries > 1900) {
        std::this_thread::yield();
      }
    }
  }

  std::atomic<bool> taken_{false};
};

}  // namespace oakum
