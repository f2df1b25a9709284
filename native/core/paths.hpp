// Where loaded libraries are on disk.
#pragma once

#include <filesystem>

namespace oakum {

// The file that holds this address, with every link followed. Empty if there is none.
std::filesystem::path library_holding(const void* address);
// A file that is installed beside liboakum.so.
std::filesystem::path beside_the_core(const char* name);

}  // namespace oakum
