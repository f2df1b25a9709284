// What a pool's slow paths share: the source of memory, how much is held, and the rules for waiting.
#pragma once

#include <condition_variable>

#include "core/on_exit.hpp"
#include "core/settings.hpp"
#include "pool/backend.hpp"
#include "pool/lane_table.hpp"

namespace oakum {

// Other threads can take what a wait has set free. They have made progress, but we cannot try for ever.
inline constexpr int kMostRounds = 64;

// One allocation that its lane could not serve.
struct Request {
  Lane& lane;
  StreamKey key;
  std::size_t size;
};

struct Outcome {
  enum { kServed, kNoMemory, kLaneChanged } verdict;
  oakum_block block{};
};

struct Supply {
  std::size_t limit() const { return settings.limit ? settings.limit->of(backend.total) : kUnlimited; }

  // Moves into their lanes the deferred blocks that no stream can be using. Returns whether any are left.
  bool collect_deferred();

  Backend& backend;
  Timeline& timeline;
  LaneTable& lanes;
  std::atomic<std::size_t> held{0};  // From the backend, live or cached.

  std::mutex mutex{};  // Before the lane table's. Guards the rest, and the stores.
  Settings settings{};
  std::size_t released = 0;  // To the backend, ever.
  bool turn_taken = false;
  std::condition_variable turn_free{};
};

// Holds the supply's mutex, except while it waits for the device.
//
// Only one thread at a time, the one with the turn, may wait or give up. So when it finds too little memory,
// none is hidden in another thread's claims, and threads that need no waiting are never held up.
class SlowPath {
 public:
  explicit SlowPath(Supply& supply) : supply_(supply), lock_(supply.mutex) {}
  ~SlowPath();

  bool has_turn() const { return has_turn_; }
  // May let go of the mutex, so hold no claims.
  void take_turn();
  // False if a graph capture rules it out. Needs the turn.
  [[nodiscard]] bool wait(Stamp stamp);

  // Needs the turn.
  template <typename Function>
  auto unlocked(Function function) {
    lock_.unlock();
    const OnExit relock([&] { lock_.lock(); });
    return function();
  }

 private:
  Supply& supply_;
  std::unique_lock<std::mutex> lock_;
  bool has_turn_ = false;
};

}  // namespace oakum
