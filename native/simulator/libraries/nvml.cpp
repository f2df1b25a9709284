// A stand-in for NVML. Like the real one it ignores CUDA_VISIBLE_DEVICES, and loads the driver but never
// starts it.
#include <dlfcn.h>

#include <atomic>
#include <cstring>
#include <map>

#include "../config.hpp"
#include "../export.hpp"
#include "../ledger.hpp"

namespace oakum::sim::nvml {

enum Status {
  kOk = 0,
  kUninitialized = 1,
  kInvalidArgument = 2,
  kNotSupported = 3,
  kNotFound = 6,
  kInsufficientSize = 7,
  kDriverNotLoaded = 9,
  kVersionMismatch = 18,
};

struct Gpu {};

struct Memory {
  std::uint64_t total, free, used;
};

struct MemoryV2 {
  unsigned version;
  std::uint64_t total, reserved, free, used;
};

struct Process {
  unsigned pid;
  std::uint64_t bytes;
  unsigned gpu_instance, compute_instance;
};

namespace {

constexpr std::uint64_t kNotAvailable = ~std::uint64_t{0};

Gpu gpus[kMaxGpus];
std::atomic<int> users = 0;

int slot_of(const Gpu* gpu) { return static_cast<int>(gpu - gpus); }

void refuse_while_locked() {
  void* const driver = dlopen("libcuda.so.1", RTLD_LAZY);
  const auto is_locked =
      reinterpret_cast<bool (*)()>(driver ? dlsym(driver, "oakum_sim_is_locked") : nullptr);
  if (is_locked && is_locked()) die("misuse of NVML: the real one blocks while the process is checkpointed.");
}

Status check(const void* result) {
  refuse_while_locked();
  return users == 0 ? kUninitialized : result ? kOk : kInvalidArgument;
}

Status check(const Gpu* gpu, const void* result) {
  return check(gpu >= gpus && gpu < gpus + config().gpus ? result : nullptr);
}

template <class Value>
Status answer(Status status, Value* result, Value value) {
  if (status == kOk) *result = value;
  return status;
}

Status answer(Status status, char* result, unsigned size, const std::string& text) {
  if (status != kOk) return status;
  if (text.size() >= size) return kInsufficientSize;
  std::memcpy(result, text.c_str(), text.size() + 1);
  return kOk;
}

}  // namespace

OAKUM_SIM_EXPORT Status nvmlInitWithFlags(unsigned) {
  if (config().broken) return kVersionMismatch;
  if (config().ledger.empty()) return kDriverNotLoaded;
  refuse_while_locked();
  ++users;
  return kOk;
}

OAKUM_SIM_EXPORT Status nvmlInit_v2() { return nvmlInitWithFlags(0); }

OAKUM_SIM_EXPORT Status nvmlShutdown() {
  for (int count = users; count > 0;) {
    if (users.compare_exchange_weak(count, count - 1)) return kOk;
  }
  return kUninitialized;
}

OAKUM_SIM_EXPORT const char* nvmlErrorString(int status) {
  return status == kOk ? "no error" : "the simulated NVML refused the call";
}

OAKUM_SIM_EXPORT Status nvmlSystemGetDriverVersion(char* version, unsigned size) {
  const int cuda = config().driver_version;
  return answer(check(version), version, size, cuda < 12020 ? "525.0" : cuda < 13000 ? "535.0" : "580.0");
}

OAKUM_SIM_EXPORT Status nvmlSystemGetCudaDriverVersion_v2(int* version) {
  return answer(check(version), version, config().driver_version);
}

OAKUM_SIM_EXPORT Status nvmlSystemGetCudaDriverVersion(int* version) {
  return nvmlSystemGetCudaDriverVersion_v2(version);
}

OAKUM_SIM_EXPORT Status nvmlDeviceGetCount_v2(int* count) {
  return answer(check(count), count, config().gpus);
}

OAKUM_SIM_EXPORT Status nvmlDeviceGetHandleByIndex_v2(unsigned slot, Gpu** gpu) {
  if (Status status = check(gpu)) return status;
  return slot < static_cast<unsigned>(config().gpus) ? answer(kOk, gpu, gpus + slot) : kInvalidArgument;
}

OAKUM_SIM_EXPORT Status nvmlDeviceGetHandleByUUID(const char* uuid, Gpu** gpu) {
  if (Status status = check(uuid ? gpu : nullptr)) return status;
  for (int slot = 0; slot < config().gpus; ++slot) {
    if (uuid_text(slot) == uuid) return answer(kOk, gpu, gpus + slot);
  }
  return kNotFound;
}

OAKUM_SIM_EXPORT Status nvmlDeviceGetIndex(Gpu* gpu, int* slot) {
  if (Status status = check(gpu, slot)) return status;
  return answer(kOk, slot, slot_of(gpu));
}

OAKUM_SIM_EXPORT Status nvmlDeviceGetName(Gpu* gpu, char* name, unsigned size) {
  return answer(check(gpu, name), name, size, kGpuName);
}

OAKUM_SIM_EXPORT Status nvmlDeviceGetUUID(Gpu* gpu, char* uuid, unsigned size) {
  if (Status status = check(gpu, uuid)) return status;
  return answer(kOk, uuid, size, uuid_text(slot_of(gpu)));
}

OAKUM_SIM_EXPORT Status nvmlDeviceGetCudaComputeCapability(Gpu* gpu, int* major, int* minor) {
  return answer(answer(check(gpu, minor ? major : nullptr), major, kComputeMajor), minor, kComputeMinor);
}

OAKUM_SIM_EXPORT Status nvmlDeviceGetMigMode(Gpu*, unsigned*, unsigned*) { return kNotSupported; }

OAKUM_SIM_EXPORT Status nvmlDeviceGetMemoryInfo(Gpu* gpu, Memory* memory) {
  if (Status status = check(gpu, memory)) return status;
  if (config().integrated) return kNotSupported;
  Ledger ledger(config().ledger);
  if (ledger.descriptor() < 0) return kDriverNotLoaded;
  std::uint64_t used = ledger.used(slot_of(gpu));
  return answer(kOk, memory, {config().memory, config().memory - used, used});
}

OAKUM_SIM_EXPORT Status nvmlDeviceGetMemoryInfo_v2(Gpu* gpu, MemoryV2* memory) {
  Memory plain;
  if (Status status = nvmlDeviceGetMemoryInfo(gpu, memory ? &plain : nullptr)) return status;
  return answer(kOk, memory, {memory->version, plain.total, 0, plain.free, plain.used});
}

// Lists the processes that have a context. Shareable memory counts for its creator, until that lets go.
OAKUM_SIM_EXPORT Status nvmlDeviceGetComputeRunningProcesses_v3(Gpu* gpu, unsigned* count,
                                                                Process* processes) {
  if (Status status = check(gpu, count)) return status;
  Ledger ledger(config().ledger);
  if (ledger.descriptor() < 0) return kDriverNotLoaded;
  std::vector<Ledger::Row> rows = ledger.rows();
  std::erase_if(rows, [&](const Ledger::Row& row) { return row.slot != slot_of(gpu); });
  std::map<unsigned, std::uint64_t> bytes;
  for (const Ledger::Row& row : rows) {
    if (row.has_context) bytes[row.pid] = 0;
  }
  for (const Ledger::Row& row : rows) {
    if (bytes.contains(row.pid)) bytes[row.pid] += row.bytes;
  }
  unsigned room = processes ? *count : 0;
  *count = static_cast<unsigned>(bytes.size());
  if (*count > room) return kInsufficientSize;
  for (auto [pid, used] : bytes) *processes++ = {pid, config().wsl ? kNotAvailable : used, ~0u, ~0u};
  return kOk;
}

OAKUM_SIM_EXPORT Status nvmlDeviceGetGraphicsRunningProcesses_v3(Gpu* gpu, unsigned* count, Process*) {
  return answer(check(gpu, count), count, 0u);
}

}  // namespace oakum::sim::nvml
