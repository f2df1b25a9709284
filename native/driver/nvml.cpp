#include "driver/nvml.hpp"

#include <dlfcn.h>
#include <unistd.h>

#include <vector>

#include "core/error.hpp"
#include "core/process.hpp"
#include "driver/description.hpp"

namespace oakum {
namespace {

struct Memory {
  unsigned long long total, free, used;
};

struct Process {
  unsigned pid;
  unsigned long long bytes;
  unsigned instances[2];
};

constexpr unsigned long long kNotAvailable = ~0ull;
constexpr unsigned kMostProcesses = 1024;

enum Function { kInit, kFind, kMemory, kProcesses };

// All are looked up at the first call, since later ones may come while the loader's lock is not to be had.
void* find(Function which) {
  static void* const functions[] = {nvml_function("nvmlInit_v2"), nvml_function("nvmlDeviceGetHandleByUUID"),
                                    nvml_function("nvmlDeviceGetMemoryInfo"),
                                    nvml_function("nvmlDeviceGetComputeRunningProcesses_v3")};
  return functions[which];
}

template <typename... Arguments>
bool ask(Function which, Arguments... arguments) {
  const auto function = reinterpret_cast<int (*)(Arguments...)>(find(which));
  return function && function(arguments...) == 0;
}

void* find_card(std::string card) {
  static std::atomic<pid_t> started_in{0};
  if (started_in != getpid() && !ask(kInit)) return nullptr;
  started_in = getpid();
  void* found = nullptr;
  // CUDA gives bare bytes, which may be those of a MIG instance.
  return ask(kFind, card.c_str(), &found) || ask(kFind, card.replace(0, 3, "MIG").c_str(), &found) ? found
                                                                                                   : nullptr;
}

}  // namespace

void* nvml_function(const char* name) {
  static std::atomic<void*> library{nullptr};
  if (!library) library = dlopen("libnvidia-ml.so.1", RTLD_LAZY);
  return library ? dlsym(library, name) : nullptr;
}

std::optional<std::size_t> free_on_card(const std::string& card) {
  if (const Inquiry present; !(obstacles & kAway) && (present || driver_is_closed())) {
    Memory memory{};
    void* const found = find_card(card);
    return found && ask(kMemory, found, &memory) ? std::optional(memory.free) : std::nullopt;
  }
  try {
    const std::string answer = run_probe(card.c_str());
    return answer.empty() ? std::nullopt : std::optional(std::stoull(answer));
  } catch (const std::exception&) {
    return {};
  }
}

std::optional<std::size_t> own_on_card(const std::string& card) {
  std::vector<Process> listed(kMostProcesses);
  unsigned count = kMostProcesses;
  void* const found = find_card(card);
  if (!found || !ask(kProcesses, found, &count, listed.data())) return {};
  listed.resize(count);
  std::erase_if(listed, [](const Process& each) { return each.pid != static_cast<unsigned>(getpid()); });
  // Where every process has the same pid, as under some sandboxes, the list says nothing of this one.
  if (listed.size() != 1 || listed[0].bytes == kNotAvailable) return {};
  return listed[0].bytes;
}

}  // namespace oakum
