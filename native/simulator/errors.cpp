// The names of error codes. Their descriptions are the simulator's own: programs should go by the code.
#include "call.hpp"

namespace oakum::sim {
namespace {

struct ErrorText {
  Result code;
  const char* name;
  const char* description;
};

constexpr ErrorText kErrorTexts[] = {
    {0, "CUDA_SUCCESS", "no error"},
    {1, "CUDA_ERROR_INVALID_VALUE", "invalid argument"},
    {2, "CUDA_ERROR_OUT_OF_MEMORY", "out of memory"},
    {3, "CUDA_ERROR_NOT_INITIALIZED", "the driver has not been started"},
    {4, "CUDA_ERROR_DEINITIALIZED", "the process is exiting"},
    {34, "CUDA_ERROR_STUB_LIBRARY", "this library is only a stub"},
    {46, "CUDA_ERROR_DEVICE_UNAVAILABLE", "the GPU cannot be used now"},
    {100, "CUDA_ERROR_NO_DEVICE", "no GPU is visible"},
    {101, "CUDA_ERROR_INVALID_DEVICE", "no GPU has that index"},
    {200, "CUDA_ERROR_INVALID_IMAGE", "the module cannot be read"},
    {201, "CUDA_ERROR_INVALID_CONTEXT", "the thread has no usable context"},
    {214, "CUDA_ERROR_ECC_UNCORRECTABLE", "memory is corrupt beyond repair"},
    {218, "CUDA_ERROR_INVALID_PTX", "the PTX does not compile"},
    {220, "CUDA_ERROR_NVLINK_UNCORRECTABLE", "a link between GPUs has failed"},
    {226, "CUDA_ERROR_CONTAINED", "the GPU contained a fault"},
    {304, "CUDA_ERROR_OPERATING_SYSTEM", "a system call failed"},
    {400, "CUDA_ERROR_INVALID_HANDLE", "the handle is not valid"},
    {401, "CUDA_ERROR_ILLEGAL_STATE", "the object is in the wrong state for this call"},
    {500, "CUDA_ERROR_NOT_FOUND", "nothing has that name"},
    {600, "CUDA_ERROR_NOT_READY", "the work has not finished"},
    {700, "CUDA_ERROR_ILLEGAL_ADDRESS", "a kernel made an illegal memory access"},
    {701, "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES", "the launch needs more than the GPU has"},
    {702, "CUDA_ERROR_LAUNCH_TIMEOUT", "a kernel ran for too long"},
    {704, "CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED", "the context can already reach that peer"},
    {705, "CUDA_ERROR_PEER_ACCESS_NOT_ENABLED", "the context was never given access to that peer"},
    {709, "CUDA_ERROR_CONTEXT_IS_DESTROYED", "the context is no longer active"},
    {710, "CUDA_ERROR_ASSERT", "a kernel failed a device-side assert"},
    {714, "CUDA_ERROR_HARDWARE_STACK_ERROR", "a kernel broke its stack"},
    {715, "CUDA_ERROR_ILLEGAL_INSTRUCTION", "a kernel ran an illegal instruction"},
    {716, "CUDA_ERROR_MISALIGNED_ADDRESS", "a kernel used a misaligned address"},
    {717, "CUDA_ERROR_INVALID_ADDRESS_SPACE", "a kernel used the wrong address space"},
    {718, "CUDA_ERROR_INVALID_PC", "a kernel jumped out of its code"},
    {719, "CUDA_ERROR_LAUNCH_FAILED", "a kernel failed"},
    {721, "CUDA_ERROR_TENSOR_MEMORY_LEAK", "a kernel left tensor memory allocated"},
    {800, "CUDA_ERROR_NOT_PERMITTED", "the call is not allowed"},
    {801, "CUDA_ERROR_NOT_SUPPORTED", "this driver cannot do that"},
    {802, "CUDA_ERROR_SYSTEM_NOT_READY", "the machine is still starting"},
    {803, "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH", "the library and the kernel module differ in version"},
    {804, "CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE", "this GPU cannot use the compatibility driver"},
    {810, "CUDA_ERROR_MPS_CLIENT_TERMINATED", "the MPS server ended this client"},
    {900, "CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED", "the call is not allowed during a capture"},
    {901, "CUDA_ERROR_STREAM_CAPTURE_INVALIDATED", "an earlier error spoiled the capture"},
    {902, "CUDA_ERROR_STREAM_CAPTURE_MERGE", "the call would join two captures"},
    {903, "CUDA_ERROR_STREAM_CAPTURE_UNMATCHED", "the capture began on another stream"},
    {904, "CUDA_ERROR_STREAM_CAPTURE_UNJOINED", "a stream of the capture was never joined back"},
    {905, "CUDA_ERROR_STREAM_CAPTURE_ISOLATION", "captured work cannot wait for work outside the capture"},
    {906, "CUDA_ERROR_STREAM_CAPTURE_IMPLICIT", "the legacy stream would wait for a capturing stream"},
    {907, "CUDA_ERROR_CAPTURED_EVENT", "the event was last recorded in a capture"},
    {908, "CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD", "the capture began on another thread"},
    {911, "CUDA_ERROR_EXTERNAL_DEVICE", "a device outside CUDA failed"},
    {999, "CUDA_ERROR_UNKNOWN", "the cause is not known"},
};

void describe_error(Result code, const char* ErrorText::* field, const char** text) {
  require(text != nullptr);
  *text = nullptr;
  for (const ErrorText& error : kErrorTexts) {
    if (error.code == code) *text = error.*field;
  }
  require(*text != nullptr);
}

}  // namespace

DRIVER_FUNCTION(6000, cuGetErrorName, Result code, const char** text) {
  return call(__func__, [&] { describe_error(code, &ErrorText::name, text); }, Stage::kLookup);
}

DRIVER_FUNCTION(6000, cuGetErrorString, Result code, const char** text) {
  return call(__func__, [&] { describe_error(code, &ErrorText::description, text); }, Stage::kLookup);
}

}  // namespace oakum::sim
