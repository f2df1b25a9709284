// Gives each stream a lane, and adds up what the lanes use.
#pragma once

#include <mutex>

#include "pool/lane.hpp"

namespace oakum {

class LaneTable {
 public:
  struct Usage {
    std::size_t used, peak;
  };

  LaneTable(Pool& pool, Timeline& timeline, std::size_t page);

  // Needs a Context::Scope. The lane may pass to another stream at any time, so check its key under its lock.
  Lane& lane_for(const StreamIdentity& stream);
  std::vector<Lane*> all();

  // Also settles the peak. Call it, holding no lane's lock, when `wanting` has used more than its allowance.
  Usage usage(Lane* wanting = nullptr);

  // Around fork, so that the child's copy is whole.
  void lock_everything();
  void unlock_everything();

  Lane& legacy;

 private:
  void retire(Lane& lane);
  void retire_finished(const StreamIdentity& newcomer);
  Lane* find_spare(bool for_graph);

  Pool& pool_;
  Timeline& timeline_;
  const std::size_t page_;
  std::mutex mutex_;  // Before any lane's lock. A lane's key, handle and graph change under both.
  std::vector<Lane*> lanes_;
  std::size_t clock_hand_ = 0;
  std::size_t peak_ = 0;
};

}  // namespace oakum
