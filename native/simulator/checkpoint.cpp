// Checkpoints of the calling process, and one private table of functions.
//
// Nothing is copied, since device memory is host memory here. The process only gives its share of each card
// back, and takes it again.
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <utility>

#include "call.hpp"
#include "contexts.hpp"

namespace oakum::sim {
namespace {

template <class Body>
Result checkpoint_call(const char* function, int pid, int from, Body body) {
  const auto checked = [&] {
    require(machine().started, kNotInitialized);
    require(pid == getpid(), kNotSupported);
    require(from < 0 || machine().process_state == from, kIllegalState);
    body(machine());
  };
  return call(function, checked, Stage::kCheckpoint);
}

bool has_any_region(Region::Kind kind) {
  return std::ranges::any_of(machine().regions, [&](const auto& each) { return each.second.kind == kind; });
}

// What a restore will say of the pages that the process has.
Result verdict_on_pages() {
  const auto judge = [](const std::shared_ptr<Physical>& pages) {
    return !pages ? kSuccess : pages->is_imported ? kNotSupported : pages->on_host ? kUnknown : kSuccess;
  };
  Result verdict = kSuccess;
  for (const auto& [address, region] : machine().regions) verdict = std::max(verdict, judge(region.physical));
  for (const auto& [handle, pages] : machine().allocations) verdict = std::max(verdict, judge(pages));
  return verdict;
}

Result private_device(Device* device) {
  return call(__func__, [&] { *device = current_card().index; });
}

// As most of the real ones, it starts with its size.
const struct {
  std::size_t size = 2 * sizeof(void*);
  Result (*function)(Device*) = private_device;
} kPrivateTable;

}  // namespace

DRIVER_FUNCTION(3000, cuGetExportTable, const void** table, const Uuid* id) {
  const auto body = [&] {
    require(table && id && std::memcmp(id->bytes, "oakum-simulator", sizeof id->bytes) == 0);
    *table = &kPrivateTable;
  };
  return call(__func__, body, Stage::kAnyTime);
}

DRIVER_FUNCTION(12080, cuCheckpointProcessGetState, int pid, int* state) {
  return checkpoint_call(__func__, pid, -1, [&](Machine& m) { give(state, m.process_state); });
}

DRIVER_FUNCTION(12080, cuCheckpointProcessLock, int pid, const LockArguments* arguments) {
  return checkpoint_call(__func__, pid, kProcessStateRunning, [&](Machine& m) {
    const auto is_idle = [&] { return m.queued.empty(); };
    const std::chrono::milliseconds longest(arguments ? arguments->milliseconds : 0);
    if (longest.count() == 0) m.work_finished.wait(m.mutex, is_idle);
    require(m.work_finished.wait_for(m.mutex, longest, is_idle), kNotReady);
    m.process_state = kProcessStateLocked;
  });
}

DRIVER_FUNCTION(12080, cuCheckpointProcessCheckpoint, int pid, void*) {
  return checkpoint_call(__func__, pid, kProcessStateLocked, [&](Machine& m) {
    require(!m.checkpoint_has_failed, kUnknown);
    m.checkpoint_has_failed = has_any_region(Region::kManaged);
    require(!m.checkpoint_has_failed, kNotSupported);
    m.restore_failure = verdict_on_pages();
    m.saved_rows = m.ledger->vacate();
    m.process_state = kProcessStateCheckpointed;
  });
}

DRIVER_FUNCTION(12080, cuCheckpointProcessRestore, int pid, void*) {
  return checkpoint_call(__func__, pid, kProcessStateCheckpointed, [&](Machine& m) {
    if (m.restore_failure == kSuccess && !m.ledger->reoccupy(m.saved_rows)) m.restore_failure = kOutOfMemory;
    if (m.restore_failure != kSuccess) throw Refusal{std::exchange(m.restore_failure, kOperatingSystem)};
    m.process_state = kProcessStateLocked;
  });
}

DRIVER_FUNCTION(12080, cuCheckpointProcessUnlock, int pid, void*) {
  return checkpoint_call(__func__, pid, kProcessStateLocked,
                         [&](Machine& m) { m.process_state = kProcessStateRunning; });
}

// For the simulated NVML, which blocks in a process that is away, as the real one does.
OAKUM_SIM_EXPORT bool oakum_sim_is_locked() {
  const std::lock_guard lock(machine().mutex);
  return machine().process_state != kProcessStateRunning && !machine().forked;
}

}  // namespace oakum::sim
