// Copies between addresses that other libraries own.
#pragma once

#include <cstddef>
#include <cstdint>

namespace oakum {

struct Place {
  int device;  // A GPU's index, or OAKUM_CPU.
  std::uintptr_t address;
};

// The copy has finished when this returns. It does not wait for earlier work on non-blocking streams.
void copy_bytes(Place to, Place from, std::size_t size);

}  // namespace oakum
