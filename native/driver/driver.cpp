#include "driver/driver.hpp"

#include <dlfcn.h>

#include <atomic>

#include "core/error.hpp"
#include "core/paths.hpp"
#include "core/process.hpp"
#include "driver/front.hpp"
#include "gate/stubs.hpp"

namespace oakum {
namespace {

std::atomic<const cu::Api*> loaded{nullptr};
std::atomic<int> gpu_count{-1};

template <typename... Parts>
[[noreturn]] void unusable(const Parts&... parts) {
  fail(OAKUM_NO_DEVICE, kNoParticularDevice, parts...);
}

cu::Api look_up_functions(void* library) {
  const auto get_address = reinterpret_cast<cu::Api::Call<const char*, void**, int, std::uint64_t, int*>>(
      gate::behind(dlsym(library, kLookupFunction)));
  if (!get_address) unusable(kDriverTooOld);

  // The version picks a signature, where a name has had several.
  const auto find = [&](auto& function, const char* name, int version) {
    constexpr std::uint64_t kLegacyDefaultStream = 1;
    void* address = nullptr;
    int status = 0;
    const cu::Result result = get_address(name, &address, version, kLegacyDefaultStream, &status);
    if (result == cu::kStubLibrary) {
      unusable(library_holding(reinterpret_cast<void*>(get_address)),
               " is the CUDA toolkit's stub, and no driver. Take its folder off LD_LIBRARY_PATH.");
    }
    if (result != cu::kSuccess) address = nullptr;
    function = reinterpret_cast<std::remove_reference_t<decltype(function)>>(address);
    return address != nullptr;
  };
  const auto need = [&](auto& function, const char* name, int version = 12000) {
    if (!find(function, name, version)) unusable("The NVIDIA driver lacks ", name, ". Update it.");
  };
  const auto want = [&](auto& function, const char* name) {
    if (!find(function, name, 12000)) function = [](auto...) { return cu::kNotSupported; };
  };

  cu::Api api{};
  // clang-format off
#define NEED(name) need(api.name, "cu" #name)
#define WANT(name) want(api.name, "cu" #name)
  NEED(Init); NEED(DriverGetVersion); NEED(GetErrorName); NEED(GetErrorString);
  NEED(DeviceGetCount); NEED(DeviceGet); NEED(DeviceGetName); NEED(DeviceGetUuid); NEED(DeviceTotalMem);
  NEED(DeviceGetAttribute); NEED(DevicePrimaryCtxRetain); NEED(DevicePrimaryCtxRelease);
  NEED(DevicePrimaryCtxReset); NEED(DevicePrimaryCtxGetState);
  NEED(CtxGetCurrent); NEED(CtxPopCurrent); NEED(CtxSetCurrent); NEED(CtxPushCurrent); NEED(CtxGetId);
  NEED(CtxGetDevice); NEED(CtxSynchronize);
  NEED(MemGetInfo); NEED(MemAlloc); NEED(MemFree); NEED(MemHostAlloc); NEED(MemFreeHost);
  NEED(MemcpyHtoD); NEED(MemcpyDtoH); NEED(MemcpyHtoDAsync); NEED(MemcpyDtoHAsync); NEED(MemcpyDtoD);
  WANT(MemGetAllocationGranularity); WANT(MemAddressReserve); WANT(MemAddressFree); WANT(MemUnmap);
  WANT(MemCreate); WANT(MemRelease); WANT(MemMap); WANT(MemSetAccess);
  WANT(MemExportToShareableHandle); WANT(MemImportFromShareableHandle);
  NEED(StreamCreate); NEED(StreamDestroy); NEED(StreamSynchronize); NEED(StreamGetId); NEED(StreamGetCtx);
  NEED(StreamWaitEvent); NEED(EventCreate); NEED(EventRecord); NEED(EventQuery); NEED(EventSynchronize);
  NEED(EventDestroy);
  NEED(StreamIsCapturing); NEED(ThreadExchangeStreamCaptureMode); NEED(UserObjectCreate);
  NEED(UserObjectRelease); NEED(GraphRetainUserObject);
#undef NEED
#undef WANT
  // clang-format on
  need(api.StreamGetCaptureInfo, "cuStreamGetCaptureInfo", 11030);
  find(api.CtxRecordEvent, "cuCtxRecordEvent", 12050);
  if (find(api.Lock, "cuCheckpointProcessLock", 12080) &&
      find(api.Restore, "cuCheckpointProcessRestore", 12080) &&
      find(api.Unlock, "cuCheckpointProcessUnlock", 12080)) {
    find(api.Checkpoint, "cuCheckpointProcessCheckpoint", 12080);
  }
  return api;
}

}  // namespace

const cu::Api& load_driver() {
  if (const cu::Api* api = loaded.load(std::memory_order_acquire)) return *api;
  // One thread loads it, and the others find it ready.
  const std::lock_guard lock(registry_mutex());
  if (loaded) return *loaded;
  load_front_if_possible();
  void* library = dlopen(kDriverLibrary, RTLD_NOW);
  if (!library) unusable("No NVIDIA driver could be loaded (", dlerror(), ").");
  void* next = next_driver();
  loaded = new cu::Api(look_up_functions(next ? next : library));
  return *loaded;
}

int start_driver() {
  if (gpu_count >= 0) return gpu_count;
  const DriverVisit visit(kNoParticularDevice);
  const cu::Api& api = load_driver();
  note_driver_started();
  int count = 0;
  cu::Result result = api.Init(0);
  if (result == cu::kSuccess) result = api.DeviceGetCount(&count);
  if (result != cu::kSuccess && result != cu::kNoDevice) {
    unusable("The NVIDIA driver failed to start: ", describe_result(result), ".");
  }
  close_driver_at_exit();
  return gpu_count = count;
}

bool driver_started() {
  if (driver_is_closed()) return false;
  if (gpu_count >= 0) return gpu_count > 0;
  if (!loaded && !dlopen(kDriverLibrary, RTLD_NOW | RTLD_NOLOAD)) return false;
  try {
    const DriverVisit visit(kNoParticularDevice);
    int count = 0;
    return load_driver().DeviceGetCount(&count) == cu::kSuccess && start_driver() > 0;
  } catch (const Error&) {
    return false;  // A driver that Oakum cannot use. describe_driver() says why.
  }
}

std::string describe_result(cu::Result result) {
  const char *name = nullptr, *meaning = nullptr;
  load_driver().GetErrorName(result, &name);
  load_driver().GetErrorString(result, &meaning);
  return join(name ? name : "CUDA error", " (", result, ")", meaning ? ": " : "", meaning ? meaning : "");
}

// NVIDIA's list, and the two errors of hardware that it calls uncorrectable: 214 (ECC) and 220 (NVLink).
bool is_fatal(cu::Result result) {
  return result == 214 || result == 220 || result == 226 || result == 700 || result == 702 || result == 710 ||
         (result >= 714 && result <= 719) || result == 721 || result == 810 || result == 911;
}

}  // namespace oakum
