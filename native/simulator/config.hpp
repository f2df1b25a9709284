// The simulated machine, as the environment describes it.
#pragma once

#include <array>
#include <cstdint>
#include <string>

namespace oakum::sim {

inline constexpr int kMaxGpus = 16;
inline constexpr std::uint64_t kMaxMemory = std::uint64_t{1} << 40;
inline constexpr char kGpuName[] = "Oakum Simulated GPU";
inline constexpr int kComputeMajor = 9;
inline constexpr int kComputeMinor = 0;

struct Config {
  int gpus = 1;
  std::uint64_t memory = 256 << 20;
  int driver_version = 13000;
  bool virtual_memory = true;
  bool memory_pools = true;
  bool wsl = false;
  bool mig = false;
  bool integrated = false;
  bool broken = false;

  bool has_host_pages() const { return virtual_memory && driver_version >= 12020 && !wsl; }

  std::string ledger;
};

const Config& config();

// `slot` is a GPU's place in the machine, which CUDA_VISIBLE_DEVICES does not change.
std::array<unsigned char, 16> uuid_bytes(int slot);
std::string uuid_text(int slot);

[[noreturn]] void die(const char* format, ...) __attribute__((format(printf, 1, 2)));

}  // namespace oakum::sim
