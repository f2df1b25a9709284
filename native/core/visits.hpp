// Knows which threads are in the driver, and keeps them out while the GPU's state is not there to be used.
#pragma once

#include <atomic>

namespace oakum {

enum Obstacle : unsigned {
  kMoving = 1,  // One thread is taking the state off the card.
  kHeld = 2,    // A service's worker has let go of its weights, and only one thread may go on.
  kAway = 4,    // The driver has checkpointed the process. A call would block, or crash.
  kParked = 8,  // The context is there, but some pooled memory is not.
  kLost = 16,   // It is away for good.
};

extern std::atomic<unsigned> obstacles;

// One for each thread, on a cache line of its own.
struct alignas(128) Visitor {
  std::atomic<int> depth{0};
  std::atomic<bool> has_worked{false};

  // What the thread's own calls have shown of its current context, and of that context's GPU.
  bool knows_context = false;
  void* context = nullptr;
  int device = -1;
  // Set if `context` was chosen while the process was away, and the driver has yet to hear of it.
  int (*set_context)(void*) = nullptr;

  std::atomic<bool> is_taken{true};
  Visitor* next = nullptr;

  // Null until the thread's first visit.
  static constinit thread_local Visitor* own;

  static Visitor& current() { return own ? *own : take(); }

  // Waits while the state is moving. Returns false if it is away, or is held by another thread. A hold
  // protects the weights, so a call that gives no work need not heed it.
  bool enter_if_present(bool heeds_hold = true) {
    const int outer = depth.load(std::memory_order_relaxed);
    if (outer > 0) return depth.store(outer + 1, std::memory_order_relaxed), true;
    depth.store(1);
    return (!(obstacles.load() & ~kParked) && !set_context) || enter_slowly(heeds_hold);
  }
  // Brings the state back if need be, and throws if it cannot.
  void enter();
  void leave() { depth.store(depth.load(std::memory_order_relaxed) - 1, std::memory_order_release); }

  void note_work() { has_worked.store(true, std::memory_order_relaxed); }
  void forget_context() { knows_context = false, device = -1; }

 private:
  static Visitor& take();
  bool enter_slowly(bool heeds_hold);
};

// Spans driver or library calls. Exit waits for it to end. It cannot begin later, or in a forked child.
class DriverVisit {
 public:
  explicit DriverVisit(int device);
  ~DriverVisit() { visitor_.leave(); }
  DriverVisit(const DriverVisit&) = delete;

 private:
  Visitor& visitor_;
};

// A visit that only reads. It is false while the process is away, and nothing inside it counts as work.
class Inquiry {
 public:
  Inquiry();
  ~Inquiry();
  Inquiry(const Inquiry&) = delete;
  explicit operator bool() const { return visitor_; }

 private:
  Visitor* visitor_;
};

// Lets a thread that moves the state pass every obstacle.
class Bypass {
 public:
  Bypass() : visitor_(Visitor::current()) { ++visitor_.depth; }
  ~Bypass() { visitor_.leave(); }
  Bypass(const Bypass&) = delete;

 private:
  Visitor& visitor_;
};

// Keeps other threads out, with kMoving or kHeld. Returns false, and lets them in again, if one stays inside.
[[nodiscard]] bool exclude_others(Obstacle obstacle, double patience);
void lift(Obstacle obstacle);
bool await_other_visitors(double patience);
// Whether any thread has worked since the marks were last taken. A call counts until it returns.
bool take_work_marks();
bool has_work_marks();

// Set before kAway is. It lifts that, or throws.
extern std::atomic<void (*)()> end_absence;
// False while the thread that holds may run the user's code, such as a signal handler.
extern std::atomic<bool> holder_may_enter;
// Whether a call has been refused during a hold, because its thread could not wait.
extern std::atomic<bool> hold_has_refused;

}  // namespace oakum
