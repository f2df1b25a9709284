// Times in seconds, on the clock that all processes of a machine share.
#pragma once

#include <chrono>
#include <thread>

namespace oakum {

inline double seconds_now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

inline void pause_for(double seconds) { std::this_thread::sleep_for(std::chrono::duration<double>(seconds)); }

}  // namespace oakum
