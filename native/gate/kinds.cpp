#include "gate/kinds.hpp"

#include <utility>

namespace oakum::gate {
namespace {

using enum Kind;

// A name that ends in a star stands for all that start so.
// clang-format off
constexpr std::pair<std::string_view, Kind> kKinds[] = {
    {"nvml*", kMonitor}, {"cuGetExportTable", kTable},
    {"cuMemcpy2D*", kAnyCopy}, {"cuMemcpy3D*", kAnyCopy}, {"cuMemcpyBatch*", kAnyCopy}, {"cuMemcpy*", kCopy},
    {"cuCtxPushCurrent", kSwitch}, {"cuCtxPopCurrent", kSwitch}, {"cuCtxCreate", kSwitch},
    {"cuCtxDestroy", kSwitch}, {"cuCtxDetach", kSwitch},

    {"cuModuleLoad*", kLoading}, {"cuModuleGet*", kLoading}, {"cuLibraryGet*", kLoading},
    {"cuKernelGetFunction", kLoading}, {"cuLaunchKernel*", kLoading}, {"cuGraphInstantiate*", kLoading},
    {"cuStreamCreate*", kLoading}, {"cuFuncGetAttribute", kLoading}, {"cuFuncSetAttribute", kLoading},

    {"cuMemAlloc*", kAllocation}, {"cuMemCreate", kAllocation}, {"cuDevicePrimaryCtxRetain", kAllocation},

    {"cuIpc*", kSharing}, {"cuGraphics*", kSharing}, {"cuImportExternal*", kSharing},
    {"cuMemImport*", kSharing}, {"cuMemExport*", kSharing}, {"cuMemPoolImport*", kSharing},
    {"cuMemPoolExport*", kSharing}, {"cuMemGetHandleForAddressRange", kSharing},
    {"cuMulticastCreate", kSharing}, {"cuMulticastAddDevice", kSharing}, {"cuEGL*", kSharing},

    {"cuMemFree", kTeardown}, {"cuMemFreeHost", kTeardown}, {"cuMemUnmap", kTeardown},
    {"cuMemRelease", kTeardown}, {"cuMemAddressFree", kTeardown}, {"cuMemPoolDestroy", kTeardown},
    {"cuEventDestroy", kTeardown}, {"cuStreamDestroy", kTeardown}, {"cuModuleUnload", kTeardown},
    {"cuGraphDestroy", kTeardown}, {"cuGraphExecDestroy", kTeardown}, {"cuArrayDestroy", kTeardown},
    {"cuTexObjectDestroy", kTeardown}, {"cuDevicePrimaryCtxRelease", kTeardown},

    {"cuStreamQuery", kIsFinished}, {"cuEventQuery", kIsFinished}, {"cuStreamSynchronize", kIsFinished},
    {"cuEventSynchronize", kIsFinished}, {"cuCtxSynchronize", kIsFinished},
    {"cuStreamIsCapturing", kIsCapturing}, {"cuCtxGetCurrent", kGetContext}, {"cuCtxSetCurrent", kSetContext},
    {"cuCtxGetDevice", kGetDevice}, {"cuGetErrorName", kErrorName}, {"cuGetErrorString", kErrorText},
    {"cuDevicePrimaryCtxGetState", kContextState},
};
// clang-format on

}  // namespace

Kind kind_of(std::string_view name) {
  if (name == "cuCtxGetDevice_v2") return kGetDeviceOf;
  name = name.substr(0, name.find('_'));
  for (const auto& [pattern, kind] : kKinds) {
    if (pattern.ends_with('*') ? name.starts_with(pattern.substr(0, pattern.size() - 1)) : name == pattern)
      return kind;
  }
  return kWork;
}

bool is_entry_point(std::string_view name) {
  return name.starts_with("nvml") ||
         (name.size() > 2 && name.starts_with("cu") && name[2] >= 'A' && name[2] <= 'Z');
}

}  // namespace oakum::gate
