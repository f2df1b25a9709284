#include "core/host_memory.hpp"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <optional>
#include <string>

#include "core/arithmetic.hpp"

namespace oakum {
namespace {

namespace fs = std::filesystem;

// The number after `label`, which starts a line.
std::optional<std::size_t> number_in(const fs::path& file, const std::string& label = "") {
  std::ifstream lines(file);
  for (std::string line; std::getline(lines, line);) {
    if (!line.starts_with(label)) continue;
    const std::size_t digit = line.find_first_of("0123456789");
    return digit == line.npos ? std::nullopt : std::optional(std::stoull(line.substr(digit)));
  }
  return {};
}

// The kernel gives up a group's idle file cache before it kills anything.
std::size_t room_in_groups(const fs::path& root, fs::path group, const char* limit, const char* used,
                           const char* idle) {
  std::size_t least = kUnlimited;
  for (;; group = group.parent_path()) {
    const fs::path folder = root / group.relative_path();
    if (const auto most = number_in(folder / limit)) {
      const std::size_t cache = number_in(folder / "memory.stat", idle).value_or(0);
      least = std::min(least, excess(*most, excess(number_in(folder / used).value_or(0), cache)));
    }
    if (!group.has_relative_path()) return least;
  }
}

}  // namespace

// Unlike sysinfo's figure, this counts the file cache that the kernel would give up.
std::size_t free_on_host() {
  return number_in("/proc/meminfo", "MemAvailable:").value_or(kUnlimited / kKiB) * kKiB;
}

std::size_t room_on_host() {
  std::size_t least = free_on_host();
  std::ifstream groups("/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    if (line.starts_with("0::")) {
      least = std::min(least, room_in_groups("/sys/fs/cgroup", line.substr(3), "memory.max", "memory.current",
                                             "inactive_file "));
    } else if (const std::size_t at = line.find(":memory:"); at != line.npos) {
      least = std::min(least,
                       room_in_groups("/sys/fs/cgroup/memory", line.substr(at + 8), "memory.limit_in_bytes",
                                      "memory.usage_in_bytes", "total_inactive_file "));
    }
  }
  return least;
}

std::size_t anonymous_memory() {
  const auto field = [](const char* label) { return number_in("/proc/self/status", label).value_or(0); };
  return (field("RssAnon:") + field("VmSwap:")) * kKiB;
}

}  // namespace oakum
