#include "core/process.hpp"

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <new>
#include <thread>

#include "core/error.hpp"

namespace oakum {

// Threads count themselves on separate cache lines, since a stream's every allocation is a visit.
struct alignas(128) Turnstile {
  std::atomic<int> inside{0};
};

struct Visitor {
  Turnstile* turnstile;
  int depth;
};

namespace {

// A visitor may be waiting for a kernel that never ends.
constexpr auto kLongestExitWait = std::chrono::seconds(2);

Turnstile turnstiles[32];
std::atomic<unsigned> visitors_seen{0};
std::atomic<bool> started{false}, closed{false}, forked{false};
thread_local Visitor this_visitor;

const int fork_handlers = pthread_atfork([] { registry_mutex().lock(); }, [] { registry_mutex().unlock(); },
                                         [] {
                                           new (&registry_mutex()) std::recursive_mutex;
                                           if (started) forked = closed = true;
                                         });

}  // namespace

DriverVisit::DriverVisit(int device) : visitor_(&this_visitor) {
  if (visitor_->depth == 0) {
    if (!visitor_->turnstile) visitor_->turnstile = &turnstiles[visitors_seen++ % std::size(turnstiles)];
    ++visitor_->turnstile->inside;
  }
  ++visitor_->depth;
  if (closed && (visitor_->depth == 1 || forked)) [[unlikely]] {
    if (--visitor_->depth == 0) --visitor_->turnstile->inside;
    if (!forked) fail(OAKUM_UNAVAILABLE, device, "The process is exiting, so the GPU can no longer be used.");
    fail(OAKUM_NO_DEVICE, device,
         "This process was forked from one that had started the CUDA driver, so it cannot use a GPU. "
         "Fork before the first GPU work, or use the \"spawn\" start method.");
  }
}

DriverVisit::~DriverVisit() {
  if (--visitor_->depth == 0) visitor_->turnstile->inside.fetch_sub(1, std::memory_order_release);
}

bool driver_is_closed() { return closed; }
bool forked_from_driver() { return forked; }
void note_driver_started() { started = true; }
void close_driver_at_exit() { std::atexit(close_driver); }

void close_driver() {
  if (closed.exchange(true) || !started) return;
  const auto deadline = std::chrono::steady_clock::now() + kLongestExitWait;
  for (Turnstile& turnstile : turnstiles) {
    const int own = this_visitor.turnstile == &turnstile && this_visitor.depth > 0;
    while (turnstile.inside > own && std::chrono::steady_clock::now() < deadline) {
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
  }
}

std::recursive_mutex& registry_mutex() {
  static auto* mutex = new std::recursive_mutex;
  return *mutex;
}

}  // namespace oakum
