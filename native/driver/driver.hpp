// The CUDA driver, opened at run time.
#pragma once

#include <string>

#include "driver/cuda_types.hpp"

namespace oakum {
namespace cu {

struct Api {
  using Id = unsigned long long;
  template <typename... Arguments>
  using Call = Result (*)(Arguments...);

  Call<unsigned> Init;
  Call<int*> DriverGetVersion;
  Call<Result, const char**> GetErrorName, GetErrorString;

  Call<int*> DeviceGetCount;
  Call<Device*, int> DeviceGet;
  Call<char*, int, Device> DeviceGetName;
  Call<Uuid*, Device> DeviceGetUuid;
  Call<std::size_t*, Device> DeviceTotalMem;
  Call<int*, int, Device> DeviceGetAttribute;
  Call<Context*, Device> DevicePrimaryCtxRetain;
  Call<Device> DevicePrimaryCtxRelease, DevicePrimaryCtxReset;
  Call<Device, unsigned*, int*> DevicePrimaryCtxGetState;

  Call<Context*> CtxGetCurrent, CtxPopCurrent;
  Call<Context> CtxSetCurrent, CtxPushCurrent;
  Call<Context, Id*> CtxGetId;
  Call<Device*> CtxGetDevice;
  Call<> CtxSynchronize;
  Call<Context, Event> CtxRecordEvent;  // Null before CUDA 12.5.

  Call<std::size_t*, std::size_t*> MemGetInfo;
  Call<Address*, std::size_t> MemAlloc;
  Call<Address> MemFree;
  Call<void**, std::size_t, unsigned> MemHostAlloc;
  Call<void*> MemFreeHost;
  Call<Address, const void*, std::size_t> MemcpyHtoD;
  Call<void*, Address, std::size_t> MemcpyDtoH;
  Call<Address, const void*, std::size_t, Stream> MemcpyHtoDAsync;
  Call<void*, Address, std::size_t, Stream> MemcpyDtoHAsync;
  Call<Address, Address, std::size_t> MemcpyDtoD;

  // On a platform that lacks one of these, it answers kNotSupported.
  Call<std::size_t*, const AllocationProperties*, int> MemGetAllocationGranularity;
  Call<Address*, std::size_t, std::size_t, Address, Id> MemAddressReserve;
  Call<Address, std::size_t> MemAddressFree, MemUnmap;
  Call<Allocation*, std::size_t, const AllocationProperties*, Id> MemCreate;
  Call<Allocation> MemRelease;
  Call<Address, std::size_t, std::size_t, Allocation, Id> MemMap;
  Call<Address, std::size_t, const AccessDescription*, std::size_t> MemSetAccess;
  Call<void*, Allocation, int, Id> MemExportToShareableHandle;
  Call<Allocation*, void*, int> MemImportFromShareableHandle;

  Call<Stream*, unsigned> StreamCreate;
  Call<Stream> StreamDestroy, StreamSynchronize;
  Call<Stream, Id*> StreamGetId;
  Call<Stream, Context*> StreamGetCtx;
  Call<Stream, Event, unsigned> StreamWaitEvent;
  Call<Event*, unsigned> EventCreate;
  Call<Event, Stream> EventRecord;
  Call<Event> EventQuery, EventSynchronize, EventDestroy;

  Call<Stream, int*> StreamIsCapturing;
  Call<Stream, int*, Id*, Graph*, const void**, std::size_t*> StreamGetCaptureInfo;
  Call<int*> ThreadExchangeStreamCaptureMode;
  Call<UserObject*, void*, void (*)(void*), unsigned, unsigned> UserObjectCreate;
  Call<UserObject, unsigned> UserObjectRelease;
  Call<Graph, UserObject, unsigned, unsigned> GraphRetainUserObject;

  // Of a process. All are null before CUDA 12.8.
  Call<int, const LockArguments*> Lock;
  Call<int, void*> Checkpoint, Restore, Unlock;
};

}  // namespace cu

inline constexpr const char* kDriverLibrary = "libcuda.so.1";
// CUDA 12.0 added it, and Oakum finds every other function through it.
inline constexpr const char* kLookupFunction = "cuGetProcAddress_v2";
inline constexpr const char* kDriverTooOld =
    "The NVIDIA driver is too old. Oakum needs version 525 (CUDA 12.0) or later.";

// Loads the driver without starting it, and behind the front if nothing else has loaded it yet.
// Throws OAKUM_NO_DEVICE with the reason.
const cu::Api& load_driver();
// Loads and starts it, and returns how many GPUs it sees.
int start_driver();
// Whether anything in this process has started it, and it may be called. Loads and starts nothing.
bool driver_started();

// Such as "CUDA_ERROR_ILLEGAL_ADDRESS (700): an illegal memory access was encountered".
std::string describe_result(cu::Result result);
// Whether the context that returned this is dead for the life of the process.
bool is_fatal(cu::Result result);

}  // namespace oakum
