// What a driver function means for a process that may leave the card.
#pragma once

#include <string_view>

namespace oakum::gate {

enum class Kind {
  kWork,
  kLoading,     // Work for which the driver may take some of the card for itself.
  kCopy,        // Work that may name another GPU's memory.
  kAnyCopy,     // The same, with the addresses out of sight.
  kSwitch,      // Work that changes the thread's context.
  kAllocation,  // Work that may wait for neighbours.
  kSharing,     // Work after which a checkpoint is not known to come back.
  kTable,       // It hands out a private table of functions.
  kMonitor,     // NVML's. It needs the process present, but is no work.
  kTeardown,    // It takes its arguments by value, so it can be made later.
  // Questions, which can be answered without the driver.
  kIsFinished,
  kIsCapturing,
  kGetContext,
  kSetContext,
  kGetDevice,
  kGetDeviceOf,
  kContextState,
  kErrorName,
  kErrorText,
};

// `name` may have the suffixes of versions and of per-thread streams. A private function has none.
Kind kind_of(std::string_view name);
// Whether it is a function of the driver or of NVML.
bool is_entry_point(std::string_view name);

}  // namespace oakum::gate
