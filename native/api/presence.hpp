// Where this process's GPU state is, as its neighbours and `oakum ps` see it.
#pragma once

#include <optional>
#include <vector>

#include "core/text.hpp"
#include "driver/gpu.hpp"
#include "neighbours/folder.hpp"

namespace oakum {

// Seconds of quiet after which the process leaves. With infinity it leaves only for a neighbour.
std::optional<double> idle_setting();
void set_idle(double seconds);

// Reasons why a checkpoint might not come back. Each is a clause, and holds while its token lives.
std::shared_ptr<void> stay_while(const std::string& reason);
void stay_for_good(const std::string& reason);
// Of any context. The front counts them.
extern std::atomic<int> captures_under_way;
// Counts the ranges of shared weights that are mapped.
extern std::atomic<int> weights_mapped;
// Empty if nothing is known to be in the way.
std::string reason_to_stay(bool but_for_weights = false);

// Call inside a visit. Those on which the process has a context or memory.
std::vector<int> gpus_in_use();
// What Oakum has counted there, which leaves out the context.
std::size_t counted_on(int gpu);

struct Share {
  int gpu;
  std::size_t bytes;
  std::size_t margin = 0;  // What a return claims beyond that.
};

class Presence {
 public:
  static Presence& own();

  // Asks NVML what the contexts take if `measures`.
  void publish(bool measures);
  // `shares` is what it has, or had, on each card.
  void move(neighbours::State state, const std::vector<Share>& shares, double swap_seconds = 0);
  void note_work();
  double quiet_seconds();

  neighbours::Listing listing{true};

 private:
  Presence();
  void write();

  std::mutex mutex_;
  neighbours::Entry entry_;
  std::vector<Share> shares_;
  std::optional<std::size_t> uncounted_[kMaxGpus];
};

}  // namespace oakum
