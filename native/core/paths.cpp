#include "core/paths.hpp"

#include <dlfcn.h>

namespace oakum {
namespace {

// Found at load time, since the path may be relative to a folder that the program then leaves.
const char anchor = 0;
const std::filesystem::path& core = *new std::filesystem::path(library_holding(&anchor));

}  // namespace

std::filesystem::path library_holding(const void* address) {
  Dl_info found{};
  std::error_code gone;
  return dladdr(address, &found) ? std::filesystem::canonical(found.dli_fname, gone) : "";
}

std::filesystem::path beside_the_core(const char* name) { return core.parent_path() / name; }

}  // namespace oakum
