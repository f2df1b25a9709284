#include "call.hpp"

#include <pthread.h>

#include <cstdarg>
#include <cstdio>
#include <cstdlib>

namespace oakum::sim {
namespace {

// Destroyed before every thread-local object that is older than the thread's first call, and on the thread
// that calls exit, before every static one.
struct ThreadEnd {
  ~ThreadEnd() { this_thread().ending = true; }
};

void after_fork_in_child() {
  Machine& m = machine();
  if (m.started) {
    m.forked = true;
    m.ledger->close();  // Or the parent's memory would stay taken for as long as this child lives.
  }
  m.mutex.unlock();
}

void check_caller() {
  ThreadState& thread = this_thread();
  if (machine().forked) misuse("called in a forked child of a process that had started the driver");
  if (thread.ending) misuse("called during exit, or from a thread-local destructor");
  if (thread.in_callback) misuse("called from a host function or a user object's destructor");
  if (thread.id == 0) thread.id = machine().new_id();
  [[maybe_unused]] thread_local ThreadEnd end;
}

void count_call(std::string_view name, Stage stage) {
  Machine& m = machine();
  auto counter = m.calls.find(name);
  if (counter == m.calls.end()) counter = m.calls.emplace(name, 0).first;
  ++counter->second;
  if (stage != Stage::kLibrary) ++m.driver_calls;
}

Result planned_failure(std::string_view name, Stage stage) {
  bool ordinary = stage == Stage::kStarted || stage == Stage::kAnyTime;
  Result error = kSuccess;
  for (PlannedFailure& failure : machine().failures) {
    if (failure.function.empty() ? !ordinary : failure.function != name) continue;
    if (--failure.calls_left == 0 && error == kSuccess) error = failure.error;
  }
  std::erase_if(machine().failures, [](const PlannedFailure& failure) { return failure.calls_left == 0; });
  return error;
}

}  // namespace

Machine& machine() {
  static Machine* const instance = [] {
    pthread_atfork([] { machine().mutex.lock(); }, [] { machine().mutex.unlock(); }, after_fork_in_child);
    return new Machine;  // Never destroyed, since threads outlive static destructors.
  }();
  return *instance;
}

ThreadState& this_thread() {
  thread_local ThreadState state;
  return state;
}

void watch_exit() {
  std::atexit([] {
    std::lock_guard lock(machine().mutex);
    machine().exiting = true;
    this_thread().ending = true;
  });
}

void misuse(const char* format, ...) {
  char message[512];
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  die("misuse of %s: %s.", this_thread().function, message);
}

std::string_view base_name(std::string_view symbol) { return symbol.substr(0, symbol.find("_v")); }

Result run_call(const char* function, Stage stage, void (*body)(void*), void* closure) {
  Machine& m = machine();
  std::lock_guard lock(m.mutex);
  this_thread().function = function;
  check_caller();
  // The real driver blocks in some calls until the process is back, and crashes in others.
  if (m.process_state != kProcessStateRunning && stage != Stage::kCheckpoint)
    misuse("called while the process is locked or checkpointed");
  std::string_view name = base_name(function);
  count_call(name, stage);
  if (Result error = planned_failure(name, stage)) return error;
  // Another thread cannot know that exit has just begun, so it gets the real driver's answer.
  if (m.exiting && stage != Stage::kLookup) return kDeinitialized;
  if (!m.started && stage == Stage::kStarted) return kNotInitialized;
  try {
    body(closure);
  } catch (const Refusal& refusal) {
    return refusal.error;
  }
  return kSuccess;
}

}  // namespace oakum::sim
