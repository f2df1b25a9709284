// Gives a name to the segmentation fault that comes of writing to read-only memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace oakum {

// From now on, a fault in this range prints `message` on stderr, and then takes its usual course.
// The range must stay mapped for the life of the process.
void announce_writes(std::uintptr_t start, std::size_t size, const std::string& message);

}  // namespace oakum
