// The driver functions that the front takes over, and the way to the real ones.
#pragma once

#include <algorithm>

#include "api/pools.hpp"
#include "core/error.hpp"
#include "neighbours/shortage.hpp"

namespace oakum::front {

using MemoryPool = struct OpaqueMemoryPool*;

void* next_symbol(const char* name);

template <std::size_t kSize>
struct Name {
  constexpr Name(const char (&given)[kSize]) { std::copy_n(given, kSize, text); }
  char text[kSize];
};

// Found as the front loads. Later, a thread that has the loader's lock may be waiting for this one.
template <Name kName>
[[gnu::visibility("hidden")]] inline void* const next_function = next_symbol(kName.text);

// The real driver's function of this exported name.
#define NEXT(name) reinterpret_cast<decltype(&name)>(next_function<#name>)

cu::Result explain_failure(const std::exception& error);

// No exception may reach a C caller. Once the process is exiting or has forked, `plain` has the call.
template <typename Body, typename Plain>
cu::Result hooked(Body body, Plain plain) noexcept {
  try {
    if (driver_is_closed()) return plain();
    return with_room_made([&] {
      const DriverVisit visit(kNoParticularDevice);
      return body();
    });
  } catch (const std::exception& error) {
    return driver_is_closed() ? plain() : explain_failure(error);
  }
}

// Makes the driver's own call, and if that succeeds, `follow`.
template <typename Call, typename Follow>
cu::Result followed(Call call, Follow follow) {
  const auto body = [&] {
    const cu::Result result = call();
    if (result == cu::kSuccess) follow();
    return result;
  };
  return hooked(body, call);
}

// The GPU of this thread's context. Without one, the driver has an error to give.
std::optional<int> current_gpu();
std::optional<int> gpu_of(cu::Context context);
std::optional<int> gpu_of(cu::Stream stream);
cu::Context context_of(cu::Stream stream);

// Captures end with their context.
void forget_captures(cu::Context context);

// clang-format off
extern "C" {
cu::Result cuGetProcAddress(const char*, void**, int, std::uint64_t);
cu::Result cuGetProcAddress_v2(const char*, void**, int, std::uint64_t, int*);

cu::Result cuMemAlloc_v2(cu::Address*, std::size_t);
cu::Result cuMemAllocPitch_v2(cu::Address*, std::size_t*, std::size_t, std::size_t, unsigned);
cu::Result cuMemAllocManaged(cu::Address*, std::size_t, unsigned);
cu::Result cuMemFree_v2(cu::Address);

cu::Result cuMemAllocAsync(cu::Address*, std::size_t, cu::Stream);
cu::Result cuMemAllocAsync_ptsz(cu::Address*, std::size_t, cu::Stream);
cu::Result cuMemAllocFromPoolAsync(cu::Address*, std::size_t, MemoryPool, cu::Stream);
cu::Result cuMemAllocFromPoolAsync_ptsz(cu::Address*, std::size_t, MemoryPool, cu::Stream);
cu::Result cuMemFreeAsync(cu::Address, cu::Stream);
cu::Result cuMemFreeAsync_ptsz(cu::Address, cu::Stream);
cu::Result cuDeviceGetMemPool(MemoryPool*, cu::Device);
cu::Result cuDeviceGetDefaultMemPool(MemoryPool*, cu::Device);
cu::Result cuMemGetMemPool(MemoryPool*, const cu::Location*, int);
cu::Result cuMemGetDefaultMemPool(MemoryPool*, const cu::Location*, int);
cu::Result cuMemPoolCreate(MemoryPool*, const cu::AllocationProperties*);
cu::Result cuMemPoolTrimTo(MemoryPool, std::size_t);
cu::Result cuMemPoolSetAttribute(MemoryPool, int, void*);
cu::Result cuMemPoolDestroy(MemoryPool);

cu::Result cuMemCreate(cu::Allocation*, std::size_t, const cu::AllocationProperties*, unsigned long long);
cu::Result cuMemRetainAllocationHandle(cu::Allocation*, void*);
cu::Result cuMemRelease(cu::Allocation);
cu::Result cuMemMap(cu::Address, std::size_t, std::size_t, cu::Allocation, unsigned long long);
cu::Result cuMemUnmap(cu::Address, std::size_t);

cu::Result cuMemGetInfo_v2(std::size_t*, std::size_t*);
cu::Result cuDeviceTotalMem_v2(std::size_t*, cu::Device);
cu::Result cuMemGetAddressRange_v2(cu::Address*, std::size_t*, cu::Address);
cu::Result cuPointerGetAttribute(void*, int, cu::Address);
cu::Result cuPointerGetAttributes(unsigned, int*, void**, cu::Address);
cu::Result cuIpcGetMemHandle(void*, cu::Address);

cu::Result cuCtxEnablePeerAccess(cu::Context, unsigned);
cu::Result cuCtxDestroy_v2(cu::Context);
cu::Result cuDevicePrimaryCtxRetain(cu::Context*, cu::Device);
cu::Result cuDevicePrimaryCtxReset_v2(cu::Device);
cu::Result cuDevicePrimaryCtxRelease_v2(cu::Device);

cu::Result cuStreamBeginCapture_v2(cu::Stream, int);
cu::Result cuStreamBeginCapture_v2_ptsz(cu::Stream, int);
cu::Result cuStreamBeginCaptureToGraph(cu::Stream, cu::Graph, const void*, const void*, std::size_t, int);
cu::Result cuStreamBeginCaptureToGraph_ptsz(cu::Stream, cu::Graph, const void*, const void*, std::size_t, int);
cu::Result cuStreamEndCapture(cu::Stream, cu::Graph*);
cu::Result cuStreamEndCapture_ptsz(cu::Stream, cu::Graph*);
cu::Result cuStreamDestroy_v2(cu::Stream);

// These are only called.
cu::Result cuCtxGetCurrent(cu::Context*);
cu::Result cuCtxGetDevice(cu::Device*);
cu::Result cuCtxPushCurrent_v2(cu::Context);
cu::Result cuCtxPopCurrent_v2(cu::Context*);
cu::Result cuStreamGetCtx(cu::Stream, cu::Context*);
cu::Result cuMemPoolGetAttribute(MemoryPool, int, void*);
}
// clang-format on

}  // namespace oakum::front
