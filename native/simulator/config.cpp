#include "config.hpp"

#include <algorithm>
#include <charconv>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <string_view>

namespace oakum::sim {
namespace {

// Takes the number off the front of `text`.
bool take_number(std::string_view& text, std::uint64_t& number) {
  auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  text.remove_prefix(end - text.data());
  return error == std::errc{};
}

int parse_gpus(const char* value) {
  std::string_view rest = value;
  std::uint64_t count = 0;
  if (!take_number(rest, count) || !rest.empty() || count > kMaxGpus) {
    die("OAKUM_SIMULATOR_GPUS must be a whole number from 0 to %d, not \"%s\".", kMaxGpus, value);
  }
  return static_cast<int>(count);
}

std::uint64_t parse_memory(const char* value) {
  std::string_view unit = value;
  std::uint64_t count = 0;
  bool valid = take_number(unit, count);
  int shift = unit == "GiB" ? 30 : unit == "MiB" ? 20 : 0;
  if (!valid || (shift == 0 && !unit.empty()) || count == 0 || count > kMaxMemory >> shift) {
    die("OAKUM_SIMULATOR_MEMORY must be bytes, MiB or GiB up to 1024GiB, such as 256MiB, not \"%s\".", value);
  }
  return count << shift;
}

void parse_driver(const char* value, Config& into) {
  for (std::string_view rest = value; !rest.empty();) {
    std::string_view flag = rest.substr(0, rest.find(','));
    rest.remove_prefix(flag.size() + (flag.size() < rest.size()));
    if (flag == "old") {
      into.driver_version = std::min(into.driver_version, 12020);
    } else if (flag == "oldest") {
      into.driver_version = 12000;
    } else if (flag == "no-vmm") {
      into.virtual_memory = false;
    } else if (flag == "no-pools") {
      into.memory_pools = false;
    } else if (flag == "wsl") {
      into.wsl = true;
    } else if (flag == "mig") {
      into.mig = true;
    } else if (flag == "integrated") {
      into.integrated = true;
    } else if (flag == "broken") {
      into.broken = true;
    } else {
      die("OAKUM_SIMULATOR_DRIVER must hold any of \"%s\", not \"%s\".",
          "old,oldest,no-vmm,no-pools,wsl,mig,integrated,broken", value);
    }
  }
}

Config read_environment() {
  Config result;
  if (const char* value = std::getenv("OAKUM_SIMULATOR_GPUS")) result.gpus = parse_gpus(value);
  if (const char* value = std::getenv("OAKUM_SIMULATOR_MEMORY")) result.memory = parse_memory(value);
  if (const char* value = std::getenv("OAKUM_SIMULATOR_DRIVER")) parse_driver(value, result);
  if (const char* value = std::getenv("OAKUM_SIMULATOR_LEDGER")) result.ledger = value;
  return result;
}

}  // namespace

const Config& config() {
  static const Config* const instance = new Config(read_environment());  // Threads outlive destructors.
  return *instance;
}

std::array<unsigned char, 16> uuid_bytes(int slot) {
  // The first byte differs, so that a short prefix names one GPU.
  std::array<unsigned char, 16> bytes{0,   'o', 'a', 'k', 'u', 'm', '-', 's',
                                      'i', 'm', 'u', 'l', 'a', 't', 'o', 'r'};
  bytes[0] = static_cast<unsigned char>(0xa0 + slot);
  return bytes;
}

std::string uuid_text(int slot) {
  std::string text = config().mig ? "MIG" : "GPU";
  int position = 0;
  for (unsigned char byte : uuid_bytes(slot)) {
    if (position == 0 || position == 4 || position == 6 || position == 8 || position == 10) text += '-';
    text += "0123456789abcdef"[byte >> 4];
    text += "0123456789abcdef"[byte & 15];
    ++position;
  }
  return text;
}

void die(const char* format, ...) {
  char message[1024];
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  std::fprintf(stderr, "oakum simulator: %s\n", message);
  std::abort();
}

}  // namespace oakum::sim
