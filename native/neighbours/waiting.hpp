// A thread's wait for room on the card.
#pragma once

#include <poll.h>
#include <signal.h>

#include <atomic>

namespace oakum::neighbours {

// The program can act on Ctrl-C or SIGTERM only once the wait ends, so they are held back until it pauses.
class Waiting {
 public:
  Waiting() {
    sigset_t held;
    sigemptyset(&held);
    sigfillset(&while_paused_);
    for (const int signal : {SIGINT, SIGTERM}) sigaddset(&held, signal);
    pthread_sigmask(SIG_BLOCK, &held, &before_);
    for (const int signal : {SIGINT, SIGTERM}) {
      if (!sigismember(&before_, signal)) sigdelset(&while_paused_, signal);
    }
    ++threads_;
  }
  ~Waiting() {
    --threads_;
    pthread_sigmask(SIG_SETMASK, &before_, nullptr);
  }
  Waiting(const Waiting&) = delete;

  bool pause_unless_interrupted(double seconds) const {
    const timespec time{0, static_cast<long>(seconds * 1e9)};
    return ppoll(nullptr, 0, &time, &while_paused_) == 0;
  }

  // Whether any thread of this process is waiting for room.
  static bool any() { return threads_ > 0; }

 private:
  static inline std::atomic<unsigned> threads_{0};
  sigset_t before_, while_paused_;
};

}  // namespace oakum::neighbours
