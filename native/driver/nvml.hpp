// What NVML knows of a card's memory. It needs no context, and sees other processes.
#pragma once

#include <optional>
#include <string>

namespace oakum {

// Loads NVML without starting it. Null if there is none.
void* nvml_function(const char* name);

// Cards go by their UUIDs. NVML blocks in a process that is away, so there a child does the asking.
std::optional<std::size_t> free_on_card(const std::string& card);
// Call inside a visit. None if NVML does not list this process, as in some containers.
std::optional<std::size_t> own_on_card(const std::string& card);

}  // namespace oakum
