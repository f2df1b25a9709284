// Loads the front: a library that takes the driver's name, so that other libraries' calls pass through Oakum.
//
// It depends on the real driver under another name, so every symbol that it lacks falls through. A folder of
// links gives each file its name, and the loader remembers names, so a process needs the folder only briefly.
#pragma once

#include <optional>
#include <string>

namespace oakum {

inline constexpr const char* kNextDriver = "liboakum-next.so";

enum class FrontMode {
  kAbsent,
  kInert,  // Other libraries' memory is counted, and nothing else.
  kCount,  // It is held to the limit too.
  kAdopt,  // Their plain allocations come from the pool.
};

enum class Loading { kDone, kNoDriver, kTooLate };

// Makes no driver call. It is too late once anything else has loaded the driver.
Loading load_front();
// Before loading the driver for a purpose that does not need the front, so that install() stays possible.
void load_front_if_possible();
// The handle of the driver behind the front, or null without a front.
void* next_driver();
// A new private folder to put first on LD_LIBRARY_PATH. None if there is no driver.
std::optional<std::string> make_front_folder();

FrontMode front_mode();
// It never falls. The front raises it to OAKUM_FRONT's as it loads.
void raise_front_mode(FrontMode mode);

}  // namespace oakum
