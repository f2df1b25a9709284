// How much memory the host has for this process.
#pragma once

#include <cstddef>

namespace oakum {

// Of the whole machine.
std::size_t free_on_host();
// That, within the limit of every control group around the process.
std::size_t room_on_host();
// What the process holds that no file backs, swapped out or not.
std::size_t anonymous_memory();

}  // namespace oakum
