// Sizes and devices as people type and read them.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

namespace oakum {

inline constexpr int kMaxGpus = 64;

// Bytes, or a share of a device's total.
struct Amount {
  std::size_t bytes = 0;
  std::optional<double> percent;

  std::size_t of(std::size_t total) const;
};

// In lower case, without the spaces around it.
std::string tidied(std::string_view text);
// In double quotes, shortened, and with control characters escaped: fit for a message or for JSON.
std::string in_quotes(std::string_view text, std::size_t most = 80);

// `name` is the setting or argument to blame.
Amount parse_amount(std::string_view name, std::string_view text);
std::size_t parse_size(std::string_view name, std::string_view text);
// Such as "10", "500ms", "5 minutes" or "1h30m".
double parse_seconds(std::string_view name, std::string_view text);
std::string format_size(std::size_t size);

int parse_device(std::string_view text);
std::string device_name(int device);

}  // namespace oakum
