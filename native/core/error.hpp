// The one exception of the core. The C interface turns it into a status, and Python into its own classes.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

#include "oakum.h"

namespace oakum {

inline constexpr int kNoParticularDevice = OAKUM_ALL_DEVICES;

template <typename... Parts>
std::string join(const Parts&... parts) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  (text << ... << parts);
  return text.str();
}

struct Error : std::runtime_error {
  Error(oakum_status status_, int device_, const std::string& message)
      : std::runtime_error(message), status(status_), device(device_) {}

  oakum_status status;
  int device;
};

template <typename... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(oakum_status status, int device, const Parts&... parts) {
  throw Error(status, device, join(parts...));
}

// For bad input.
template <typename... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  fail(OAKUM_INVALID, kNoParticularDevice, parts...);
}

}  // namespace oakum
