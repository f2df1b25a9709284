#include "driver/description.hpp"

#include <dlfcn.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "core/error.hpp"
#include "core/paths.hpp"
#include "core/process.hpp"
#include "core/text.hpp"
#include "driver/driver.hpp"
#include "gate/stubs.hpp"

namespace oakum {
namespace {

// A driver with no persistence daemon takes seconds for each GPU. One that has lost a GPU may never answer.
constexpr int kProbeSeconds = 120;

std::string json_text(std::string_view text) { return in_quotes(text, 4096); }
const char* json_flag(bool flag) { return flag ? "true" : "false"; }

DriverDescription without_gpus(bool present, const std::string& error) {
  return {0, join("{\"present\": ", json_flag(present),
                  ", \"error\": ", error.empty() ? "null" : json_text(error),
                  ", \"version\": 0, \"path\": \"\", \"gpus\": [], \"context_fence\": false, "
                  "\"checkpoints\": false}")};
}

std::string describe_gpu(const cu::Api& api, int index) {
  const auto check = [&](cu::Result result) {
    if (result != cu::kSuccess) {
      fail(OAKUM_NO_DEVICE, index, device_name(index), " does not answer: ", describe_result(result), ".");
    }
  };
  cu::Device device = 0;
  char name[256] = "";
  cu::Uuid uuid{};
  std::size_t total = 0;
  check(api.DeviceGet(&device, index));
  check(api.DeviceGetName(name, sizeof name, device));
  check(api.DeviceGetUuid(&uuid, device));
  check(api.DeviceTotalMem(&total, device));
  const auto attribute = [&](int which) {
    int value = 0;
    check(api.DeviceGetAttribute(&value, which, device));
    return value;
  };
  return join("{\"name\": ", json_text(name), ", \"uuid\": \"", uuid_text(uuid), "\", \"total\": ", total,
              ", \"compute_capability\": [", attribute(cu::kAttributeComputeCapabilityMajor), ", ",
              attribute(cu::kAttributeComputeCapabilityMinor),
              "], \"virtual_memory\": ", json_flag(attribute(cu::kAttributeVirtualMemoryManagement)),
              ", \"exportable_memory\": ", json_flag(attribute(cu::kAttributePosixFileDescriptor)), "}");
}

}  // namespace

// Its answer ends in a null byte unless it has crashed or hung.
std::string run_probe(const char* question) {
  static const std::string& probe = *new std::string(beside_the_core("oakum-probe"));
  const auto cannot = [&](int code) {
    fail(OAKUM_UNAVAILABLE, kNoParticularDevice, "Could not run ", probe, ": ", std::strerror(code), ".");
  };
  int ends[2];
  if (pipe2(ends, O_CLOEXEC) != 0) cannot(errno);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
  char* const arguments[] = {const_cast<char*>(probe.c_str()), const_cast<char*>(question), nullptr};
  pid_t child = 0;
  const int problem = posix_spawn(&child, arguments[0], &actions, nullptr, arguments, environ);
  posix_spawn_file_actions_destroy(&actions);
  close(ends[1]);

  std::string answer;
  for (pollfd readable{ends[0], POLLIN, 0}; problem == 0 && !answer.ends_with('\0');) {
    char piece[4096];
    const int ready = poll(&readable, 1, kProbeSeconds * 1000);
    const ssize_t length = ready > 0 ? read(ends[0], piece, sizeof piece) : ready;
    if (ready == 0) kill(child, SIGKILL);
    if (length < 0 && errno == EINTR) continue;
    if (length <= 0) break;
    answer.append(piece, length);
  }
  close(ends[0]);
  if (problem != 0) cannot(problem);
  while (waitpid(child, nullptr, 0) < 0 && errno == EINTR) {
  }
  if (!answer.ends_with('\0'))
    fail(OAKUM_UNAVAILABLE, kNoParticularDevice, "The NVIDIA driver crashed or hung while it started.");
  answer.pop_back();
  return answer;
}

namespace {

DriverDescription ask_probe() {
  try {
    const std::string answer = run_probe("describe");
    return {std::stoi(answer), answer.substr(answer.find('{'))};
  } catch (const Error& error) {
    return without_gpus(true, error.what());
  }
}

}  // namespace

std::string uuid_text(const cu::Uuid& uuid) {
  std::string text = "GPU";
  for (int at = 0; at < 16; ++at) {
    if (at == 0 || at == 4 || at == 6 || at == 8 || at == 10) text += '-';
    for (const int half : {uuid.bytes[at] >> 4, uuid.bytes[at] & 15}) text += "0123456789abcdef"[half];
  }
  return text;
}

DriverDescription describe_driver_here() {
  if (!dlopen(kDriverLibrary, RTLD_NOW)) {
    const std::string problem = dlerror();
    const bool absent = problem.starts_with(join(kDriverLibrary, ": cannot open"));
    return without_gpus(!absent, absent ? "" : problem);
  }
  try {
    const DriverVisit visit(kNoParticularDevice);
    const int count = start_driver();
    const cu::Api& api = load_driver();
    int version = 0;
    api.DriverGetVersion(&version);
    std::string gpus;
    for (int index = 0; index < count; ++index) gpus += join(index ? ", " : "", describe_gpu(api, index));
    return {count, join("{\"present\": true, \"error\": null, \"version\": ", version,
                        ", \"path\": ", json_text(locate_driver_here()), ", \"gpus\": [", gpus,
                        "], \"context_fence\": ", json_flag(api.CtxRecordEvent),
                        ", \"checkpoints\": ", json_flag(api.Checkpoint), "}")};
  } catch (const Error& error) {
    return without_gpus(true, error.what());
  }
}

std::string locate_driver_here() {
  void* library = dlopen(kDriverLibrary, RTLD_LAZY);
  if (!library) return "";
  if (!dlsym(library, kLookupFunction)) return kDriverTooOld;
  return library_holding(gate::behind(dlsym(library, "cuInit")));  // A front has no cuInit of its own.
}

std::string locate_driver() {
  return dlopen(kDriverLibrary, RTLD_LAZY | RTLD_NOLOAD) ? locate_driver_here() : run_probe("locate");
}

DriverDescription describe_driver() {
  const Inquiry present;
  return (present && driver_started()) || forked_from_driver() ? describe_driver_here() : ask_probe();
}

}  // namespace oakum
