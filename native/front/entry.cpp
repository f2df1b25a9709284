// How libraries reach the hooks: by the front's exported names, or through cuGetProcAddress.
#include <dlfcn.h>

#include <cstdlib>

#include "api/presence.hpp"
#include "core/notices.hpp"
#include "front/hooks.hpp"
#include "gate/stubs.hpp"

namespace oakum::front {
namespace {

constexpr std::uint64_t kLegacyStreams = 1, kPerThreadStreams = 2;

struct Hook {
  std::string_view name;
  int version;  // One at which the name has the hook's signature.
  void* function;
  void* per_thread_function;
};

template <typename Function>
Hook hook(std::string_view name, Function function, std::type_identity_t<Function> per_thread = nullptr,
          int version = 12000) {
  return {name, version, reinterpret_cast<void*>(function), reinterpret_cast<void*>(per_thread)};
}

const Hook kHooks[] = {
    hook("cuGetProcAddress", cuGetProcAddress, nullptr, 11030),
    hook("cuGetProcAddress", cuGetProcAddress_v2),
    hook("cuMemAlloc", cuMemAlloc_v2),
    hook("cuMemAllocPitch", cuMemAllocPitch_v2),
    hook("cuMemAllocManaged", cuMemAllocManaged),
    hook("cuMemFree", cuMemFree_v2),
    hook("cuMemAllocAsync", cuMemAllocAsync, cuMemAllocAsync_ptsz),
    hook("cuMemAllocFromPoolAsync", cuMemAllocFromPoolAsync, cuMemAllocFromPoolAsync_ptsz),
    hook("cuMemFreeAsync", cuMemFreeAsync, cuMemFreeAsync_ptsz),
    hook("cuDeviceGetMemPool", cuDeviceGetMemPool),
    hook("cuDeviceGetDefaultMemPool", cuDeviceGetDefaultMemPool),
    hook("cuMemGetMemPool", cuMemGetMemPool, nullptr, 13000),
    hook("cuMemGetDefaultMemPool", cuMemGetDefaultMemPool, nullptr, 13000),
    hook("cuMemPoolCreate", cuMemPoolCreate),
    hook("cuMemPoolTrimTo", cuMemPoolTrimTo),
    hook("cuMemPoolSetAttribute", cuMemPoolSetAttribute),
    hook("cuMemPoolDestroy", cuMemPoolDestroy),
    hook("cuMemCreate", cuMemCreate),
    hook("cuMemRetainAllocationHandle", cuMemRetainAllocationHandle),
    hook("cuMemRelease", cuMemRelease),
    hook("cuMemMap", cuMemMap),
    hook("cuMemUnmap", cuMemUnmap),
    hook("cuMemGetInfo", cuMemGetInfo_v2),
    hook("cuDeviceTotalMem", cuDeviceTotalMem_v2),
    hook("cuMemGetAddressRange", cuMemGetAddressRange_v2),
    hook("cuPointerGetAttribute", cuPointerGetAttribute),
    hook("cuPointerGetAttributes", cuPointerGetAttributes),
    hook("cuIpcGetMemHandle", cuIpcGetMemHandle),
    hook("cuCtxEnablePeerAccess", cuCtxEnablePeerAccess),
    hook("cuCtxDestroy", cuCtxDestroy_v2),
    hook("cuDevicePrimaryCtxRetain", cuDevicePrimaryCtxRetain),
    hook("cuDevicePrimaryCtxReset", cuDevicePrimaryCtxReset_v2),
    hook("cuDevicePrimaryCtxRelease", cuDevicePrimaryCtxRelease_v2),
    hook("cuStreamBeginCapture", cuStreamBeginCapture_v2, cuStreamBeginCapture_v2_ptsz),
    hook("cuStreamBeginCaptureToGraph", cuStreamBeginCaptureToGraph, cuStreamBeginCaptureToGraph_ptsz, 12030),
    hook("cuStreamEndCapture", cuStreamEndCapture, cuStreamEndCapture_ptsz),
    hook("cuStreamDestroy", cuStreamDestroy_v2),
};

// A name has other signatures at other versions. So a hook only stands in for the very function that it
// knows.
void* hook_for(const char* name, void* function) {
  for (const Hook& known : kHooks) {
    if (known.name != name) continue;
    for (const std::uint64_t streams : {kLegacyStreams, kPerThreadStreams}) {
      void* real = nullptr;
      int status = 0;
      void* const replacement = streams == kLegacyStreams ? known.function : known.per_thread_function;
      NEXT(cuGetProcAddress_v2)(name, &real, known.version, streams, &status);
      if (real && real == function && replacement) return replacement;
    }
  }
  return function;
}

void substitute(const char* name, int version, void** function) {
  *function = gate::hand_out(name, version, hook_for(name, *function));
}

[[gnu::constructor]] void announce_front() {
  const char* wanted = std::getenv("OAKUM_FRONT");
  const std::string mode = tidied(wanted ? wanted : "");
  raise_front_mode(mode == "adopt"   ? FrontMode::kAdopt
                   : mode == "count" ? FrontMode::kCount
                                     : FrontMode::kInert);
  // Other programs can only sleep if they import Oakum, which then says so.
  gate::offer(reinterpret_cast<void*>(next_symbol), mode == "adopt" || idle_setting());
}

}  // namespace

void* next_symbol(const char* name) {
  static void* const driver = dlopen(kNextDriver, RTLD_LAZY | RTLD_NOLOAD);
  // A program that links to a function which its driver lacks would not have started without the front.
  constexpr cu::Result (*kNotSupported)() = [] { return cu::kNotSupported; };
  void* symbol = gate::behind(dlsym(driver, name));
  return symbol ? symbol : reinterpret_cast<void*>(kNotSupported);
}

cu::Result explain_failure(const std::exception& error) {
  const auto* known = dynamic_cast<const Error*>(&error);
  if (!known || known->status == OAKUM_OUT_OF_MEMORY || known->status == OAKUM_TOO_LARGE)
    return cu::kOutOfMemory;
  if (known->status == OAKUM_CONTEXT_LOST) {
    std::size_t free = 0, total = 0;
    if (const cu::Result sticky = NEXT(cuMemGetInfo_v2)(&free, &total)) return sticky;
  }
  post_notice("refused", known->device, 0, error.what());
  return cu::kInvalidValue;
}

std::optional<int> current_gpu() {
  cu::Device device = 0;
  return NEXT(cuCtxGetDevice)(&device) == cu::kSuccess ? std::optional(device) : std::nullopt;
}

std::optional<int> gpu_of(cu::Context context) {
  cu::Context current = nullptr;
  if (NEXT(cuCtxGetCurrent)(&current) == cu::kSuccess && current == context) return current_gpu();
  if (!context || NEXT(cuCtxPushCurrent_v2)(context) != cu::kSuccess) return {};
  const std::optional<int> gpu = current_gpu();
  NEXT(cuCtxPopCurrent_v2)(&current);
  return gpu;
}

std::optional<int> gpu_of(cu::Stream stream) {
  if (is_legacy(stream) || is_per_thread(stream)) return current_gpu();
  const cu::Context context = context_of(stream);
  return context ? gpu_of(context) : std::nullopt;
}

cu::Context context_of(cu::Stream stream) {
  cu::Context context = nullptr;
  return NEXT(cuStreamGetCtx)(stream, &context) == cu::kSuccess ? context : nullptr;
}

cu::Result cuGetProcAddress(const char* name, void** function, int version, std::uint64_t flags) {
  const cu::Result result = NEXT(cuGetProcAddress)(name, function, version, flags);
  if (result == cu::kSuccess) substitute(name, version, function);
  return result;
}

cu::Result cuGetProcAddress_v2(const char* name, void** function, int version, std::uint64_t flags,
                               int* status) {
  const cu::Result result = NEXT(cuGetProcAddress_v2)(name, function, version, flags, status);
  if (result == cu::kSuccess) substitute(name, version, function);
  return result;
}

// The loader searches our own folder first, finds this very file there, and from then on knows it by that
// name.
extern "C" void oakum_front_claim_names() {
  void* volatile not_a_tail_call = dlopen("libcuda.so", RTLD_LAZY);
  (void)not_a_tail_call;
}

}  // namespace oakum::front
