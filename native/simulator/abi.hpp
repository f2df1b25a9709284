// The parts of the driver's binary interface that only the simulator needs.
// A test checks each value against cuda-bindings.
#pragma once

#include "../driver/cuda_types.hpp"

namespace oakum::sim {

using namespace cu;

using GraphExec = struct OpaqueGraphExec*;
using Module = struct OpaqueModule*;
using Function = struct OpaqueFunction*;
using MemoryPool = struct OpaqueMemoryPool*;
using HostFunction = void (*)(void*);

inline constexpr Result kInvalidDevice = 101;
inline constexpr Result kInvalidPtx = 218;
inline constexpr Result kOperatingSystem = 304;
inline constexpr Result kIllegalState = 401;
inline constexpr Result kNotFound = 500;
inline constexpr Result kIllegalAddress = 700;
inline constexpr Result kPeerAccessAlreadyEnabled = 704;
inline constexpr Result kPeerAccessNotEnabled = 705;
inline constexpr Result kMisalignedAddress = 716;
inline constexpr Result kSystemDriverMismatch = 803;
inline constexpr Result kStreamCaptureInvalidated = 901;
inline constexpr Result kStreamCaptureMerge = 902;
inline constexpr Result kStreamCaptureUnmatched = 903;
inline constexpr Result kStreamCaptureUnjoined = 904;
inline constexpr Result kStreamCaptureIsolation = 905;
inline constexpr Result kCapturedEvent = 907;
inline constexpr Result kStreamCaptureWrongThread = 908;

inline constexpr int kAttributeMultiprocessorCount = 16;
inline constexpr int kAttributePciBusId = 33;
inline constexpr int kAttributeUnifiedAddressing = 41;
inline constexpr int kAttributeManagedMemory = 83;
inline constexpr int kAttributeMemoryPoolsSupported = 115;
inline constexpr int kAttributeHostNumaVirtualMemoryManagementSupported = 141;

inline constexpr int kProcessStateRunning = 0;
inline constexpr int kProcessStateLocked = 1;
inline constexpr int kProcessStateCheckpointed = 2;

inline constexpr unsigned kMemAttachGlobal = 1;
inline constexpr unsigned kMemAttachHost = 2;
inline constexpr int kAllocationTypeManaged = 2;
inline constexpr int kMemoryTypeHost = 1;
inline constexpr int kMemoryTypeDevice = 2;
inline constexpr std::size_t kIpcHandleSize = 64;

inline constexpr int kPoolReleaseThreshold = 4;
inline constexpr int kPoolReservedMemCurrent = 5;
inline constexpr int kPoolReservedMemHigh = 6;
inline constexpr int kPoolUsedMemCurrent = 7;
inline constexpr int kPoolUsedMemHigh = 8;

inline constexpr int kPointerContext = 1;
inline constexpr int kPointerMemoryType = 2;
inline constexpr int kPointerDevicePointer = 3;
inline constexpr int kPointerIsManaged = 8;
inline constexpr int kPointerDeviceOrdinal = 9;
inline constexpr int kPointerIsLegacyCudaIpcCapable = 10;
inline constexpr int kPointerRangeStartAddr = 11;
inline constexpr int kPointerRangeSize = 12;
inline constexpr int kPointerMempoolHandle = 17;

inline constexpr int kCaptureStatusInvalidated = 2;
inline constexpr int kCaptureModeGlobal = 0;

inline constexpr int kAccessNone = 0;
inline constexpr int kGranularityRecommended = 1;

inline constexpr unsigned kProcAddressPerThreadStream = 2;
inline constexpr int kProcAddressSuccess = 0;
inline constexpr int kProcAddressSymbolNotFound = 1;
inline constexpr int kProcAddressVersionNotSufficient = 2;

}  // namespace oakum::sim
