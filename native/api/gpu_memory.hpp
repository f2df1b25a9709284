// All the memory that Oakum manages on one GPU: its meter, its pool, and the spill behind that.
#pragma once

#include "api/spill.hpp"

namespace oakum {

class GpuMemory final : public Pool::Keeper {
 public:
  // Hold the registry's mutex, as for `adopt`.
  explicit GpuMemory(Gpu& gpu);

  // Refuses what this GPU cannot do.
  void check_settings(const Settings& settings);
  // Returns whether the caches should now be emptied.
  bool adopt(Settings settings);
  std::vector<Pool*> pools();
  Pool::Figures figures();
  std::size_t spilled();
  void add_peer(int peer);
  bool has_peers();

  void wake() override;
  std::optional<oakum_block> rescue(std::size_t size, const StreamIdentity& stream) override;
  std::size_t spill_budget() override;

  // Set by the front. It drops what dead contexts took with them, and trims the driver's own pools.
  static inline std::atomic<void (*)(int gpu)> tidy_front{nullptr};

  Meter meter;
  Pool pool;

 private:
  std::atomic<Spill*> spill_{nullptr};
  std::atomic<std::size_t> joint_peak_{0};
  std::set<int> peers_;
};

}  // namespace oakum
