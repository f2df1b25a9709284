#include "core/process.hpp"

#include <dlfcn.h>
#include <pthread.h>

#include <cstdlib>
#include <new>

namespace oakum {
namespace {

// A visitor may be waiting for a kernel that never ends.
constexpr double kLongestExitWait = 2;

std::atomic<bool> started{false}, closed{false}, forked{false};

// Found now, since a thread that waits for room may be keeping the loader's lock from us.
const auto is_finalizing = [] {
  void* const found = dlsym(RTLD_DEFAULT, "Py_IsFinalizing");
  return reinterpret_cast<int (*)()>(found ? found : dlsym(RTLD_DEFAULT, "_Py_IsFinalizing"));
}();

const int fork_handlers = pthread_atfork([] { registry_mutex().lock(); }, [] { registry_mutex().unlock(); },
                                         [] {
                                           new (&registry_mutex()) std::recursive_mutex;
                                           if (started) forked = closed = true;
                                         });

}  // namespace

bool driver_is_closed() { return closed; }
bool forked_from_driver() { return forked; }
void note_driver_started() { started = true; }
void close_driver_at_exit() { std::atexit(close_driver); }

bool is_exiting() { return driver_is_closed() || (is_finalizing && is_finalizing()); }

void close_driver() {
  if (closed.exchange(true) || !started) return;
  // The driver must not shut down under a checkpoint.
  for (unsigned seen = obstacles; seen & kMoving; seen = obstacles) obstacles.wait(seen);
  await_other_visitors(kLongestExitWait);
}

std::recursive_mutex& registry_mutex() {
  static auto* mutex = new std::recursive_mutex;
  return *mutex;
}

}  // namespace oakum
