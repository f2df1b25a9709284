// The few types and constants of the CUDA driver's binary interface that Oakum uses.
// A test checks each value and layout against cuda-bindings.
#pragma once

#include <cstddef>
#include <cstdint>

namespace oakum::cu {

using Result = int;
using Device = int;
using Address = unsigned long long;
using Allocation = unsigned long long;  // A handle to physical memory.
using Context = struct OpaqueContext*;
using Stream = struct OpaqueStream*;
using Event = struct OpaqueEvent*;
using Graph = struct OpaqueGraph*;
using UserObject = struct OpaqueUserObject*;

inline constexpr Result kSuccess = 0;
inline constexpr Result kInvalidValue = 1;
inline constexpr Result kOutOfMemory = 2;
inline constexpr Result kNotInitialized = 3;
inline constexpr Result kDeinitialized = 4;
inline constexpr Result kStubLibrary = 34;
inline constexpr Result kDeviceUnavailable = 46;
inline constexpr Result kNoDevice = 100;
inline constexpr Result kInvalidContext = 201;
inline constexpr Result kInvalidHandle = 400;
inline constexpr Result kNotReady = 600;
inline constexpr Result kContextIsDestroyed = 709;
inline constexpr Result kNotSupported = 801;
inline constexpr Result kStreamCaptureUnsupported = 900;
inline constexpr Result kStreamCaptureImplicit = 906;
inline constexpr Result kUnknown = 999;

inline constexpr std::uintptr_t kStreamLegacy = 1;
inline constexpr std::uintptr_t kStreamPerThread = 2;
inline constexpr unsigned kStreamNonBlocking = 1;
inline constexpr unsigned kEventDisableTiming = 2;
inline constexpr unsigned kHostAllocPortable = 1;

inline constexpr int kAttributeIntegrated = 18;
inline constexpr int kAttributeComputeCapabilityMajor = 75;
inline constexpr int kAttributeComputeCapabilityMinor = 76;
inline constexpr int kAttributeVirtualMemoryManagement = 102;
inline constexpr int kAttributePosixFileDescriptor = 103;
inline constexpr int kAttributeHostNumaId = 134;

inline constexpr int kCaptureStatusNone = 0;
inline constexpr int kCaptureStatusActive = 1;
inline constexpr int kCaptureModeRelaxed = 2;
inline constexpr unsigned kUserObjectNoDestructorSync = 1;
inline constexpr unsigned kGraphUserObjectMove = 1;

inline constexpr int kAllocationTypePinned = 1;
inline constexpr int kLocationTypeDevice = 1;
inline constexpr int kLocationTypeHostNuma = 3;
inline constexpr int kHandleTypePosixFileDescriptor = 1;
inline constexpr int kAccessRead = 1;
inline constexpr int kAccessReadWrite = 3;
inline constexpr int kGranularityMinimum = 0;

struct Uuid {
  unsigned char bytes[16];
};

struct Location {
  int type;
  int id;
};

struct AllocationProperties {
  int type;
  int handle_types;
  Location location;
  void* windows_metadata;
  unsigned char flags[8];
};

struct LockArguments {
  unsigned milliseconds;
  unsigned reserved[15];
};

struct AccessDescription {
  Location location;
  int flags;
};

}  // namespace oakum::cu
