// What the driver and its GPUs are, found without starting the driver in this process.
#pragma once

#include <string>

#include "driver/cuda_types.hpp"

namespace oakum {

struct DriverDescription {
  int gpu_count;
  std::string json;  // Its fields are listed in _native.pyi.
};

// Starting the driver spoils fork, so unless that has happened, the oakum-probe program does the asking.
DriverDescription describe_driver();
// Starts the driver.
DriverDescription describe_driver_here();

// The real driver's file, nothing if there is none, or kDriverTooOld. Only the second loads it into this
// process.
std::string locate_driver();
std::string locate_driver_here();

// What oakum-probe answers. Throws OAKUM_UNAVAILABLE if it crashes or hangs.
std::string run_probe(const char* question);

std::string uuid_text(const cu::Uuid& uuid);

}  // namespace oakum
