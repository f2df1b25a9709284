// cuGetProcAddress: finds a function by its base name and a CUDA version.
#include <algorithm>

#include "call.hpp"

namespace oakum::sim {
namespace {

constinit const EntryPoint* first_entry_point = nullptr;

// A platform need not hand out the functions of a feature that it lacks.
bool is_withheld(std::string_view name) {
  constexpr std::string_view kOfPages[] = {"cuMemGetAllocationGranularity", "cuMemAddressReserve",
                                           "cuMemCreate", "cuMemMap"};
  return !config().virtual_memory &&
         (std::ranges::count(kOfPages, name) || name.ends_with("ShareableHandle"));
}

void look_up(const char* name, void** function, int version, std::uint64_t flags, int* status) {
  require(name != nullptr && function != nullptr && flags <= kProcAddressPerThreadStream);
  *function = nullptr;
  give(status, kProcAddressSymbolNotFound);
  require(version <= config().driver_version);
  if (is_withheld(name)) return;
  const EntryPoint* best = nullptr;
  for (const EntryPoint* entry = first_entry_point; entry != nullptr; entry = entry->next) {
    if (base_name(entry->symbol) != name || entry->version > config().driver_version) continue;
    give(status, kProcAddressVersionNotSufficient);
    if (entry->version <= version && (best == nullptr || entry->version > best->version)) best = entry;
  }
  if (best == nullptr) return;
  *function = flags == kProcAddressPerThreadStream ? best->per_thread : best->legacy;
  give(status, kProcAddressSuccess);
}

}  // namespace

EntryPoint::EntryPoint(const char* name, int since, void* legacy_form, void* per_thread_form)
    : symbol(name),
      version(since),
      legacy(legacy_form),
      per_thread(per_thread_form),
      next(first_entry_point) {
  first_entry_point = this;
}

bool is_driver_function(std::string_view name) {
  for (const EntryPoint* entry = first_entry_point; entry != nullptr; entry = entry->next) {
    if (base_name(entry->symbol) == name) return true;
  }
  return false;
}

DRIVER_FUNCTION(11030, cuGetProcAddress, const char* name, void** function, int version,
                std::uint64_t flags) {
  auto body = [&] {
    look_up(name, function, version, flags, nullptr);
    require(*function != nullptr, kNotFound);
  };
  return call(__func__, body, Stage::kLookup);
}

DRIVER_FUNCTION(12000, cuGetProcAddress_v2, const char* name, void** function, int version,
                std::uint64_t flags, int* status) {
  return call(__func__, [&] { look_up(name, function, version, flags, status); }, Stage::kLookup);
}

}  // namespace oakum::sim
