#include "pool/supply.hpp"

#include <utility>

namespace oakum {

bool Supply::collect_deferred() {
  bool polled = false, any_left = false;
  for (Lane* lane : lanes.all()) {
    std::unique_lock lock(lane->lock);
    if (!lane->has_deferred() || lane->is_frozen()) continue;
    if (!std::exchange(polled, true)) {
      lock.unlock();
      timeline.poll();
      lock.lock();
    }
    lane->collect_deferred(timeline);
    any_left |= lane->has_deferred();
  }
  return any_left;
}

SlowPath::~SlowPath() {
  if (!has_turn_) return;
  supply_.turn_taken = false;
  supply_.turn_free.notify_one();
}

void SlowPath::take_turn() {
  if (has_turn_) return;
  supply_.turn_free.wait(lock_, [&] { return !supply_.turn_taken; });
  supply_.turn_taken = has_turn_ = true;
}

bool SlowPath::wait(Stamp stamp) {
  return supply_.timeline.has_passed(stamp) || unlocked([&] { return supply_.timeline.wait(stamp); });
}

}  // namespace oakum
