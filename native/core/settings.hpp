// What configure() and the OAKUM_* variables set. A call wins over a variable.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>

#include "core/arithmetic.hpp"
#include "core/text.hpp"

namespace oakum {

enum class PoolKind { kPaged, kNaive, kRound, kNone };

struct Settings {
  std::optional<PoolKind> pool;  // The default depends on the device.
  std::optional<Amount> limit;
  std::optional<Amount> reserve;  // The default depends on the pool.
  std::optional<Amount> spill;
  std::size_t page_size = 4 * kKiB;
  std::size_t large_round_size = 2 * kMiB;
  int round_cutoff = 24;
};

// By name. No value restores the default.
using SettingChanges = std::map<std::string, std::optional<std::string>>;

// For a device or OAKUM_ALL_DEVICES. Changes nothing if any of it is invalid, or if `check` throws.
void change_settings(int device, const SettingChanges& changes,
                     const std::function<void(int device, const Settings&)>& check);
Settings settings_of(int device);

}  // namespace oakum
