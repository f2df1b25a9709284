#include "core/visits.hpp"

#include <dlfcn.h>
#include <pthread.h>

#include <algorithm>
#include <utility>

#include "core/clock.hpp"
#include "core/error.hpp"
#include "core/process.hpp"

namespace oakum {

std::atomic<unsigned> obstacles{0};
std::atomic<void (*)()> end_absence{nullptr};
std::atomic<bool> hold_has_refused{false}, holder_may_enter{false};
constinit thread_local Visitor* Visitor::own = nullptr;

namespace {

// Whoever is inside may be waiting for a thread that we keep out, so no try lasts long.
constexpr double kLongestExclusion = 0.02;

std::atomic<Visitor*> first_visitor{nullptr}, holder{nullptr};

void give_up(Visitor& visitor) {
  visitor.depth = 0;
  visitor.forget_context();
  visitor.set_context = nullptr;
  visitor.is_taken = false;
}

// A key's destructor runs after those of thread-local objects, which may still call the driver.
const pthread_key_t thread_end = [] {
  pthread_key_t key{};
  pthread_key_create(&key, [](void*) { give_up(*std::exchange(Visitor::own, nullptr)); });
  pthread_atfork(nullptr, nullptr, [] {
    for (Visitor* each = first_visitor; each; each = each->next) {
      if (each != Visitor::own) give_up(*each);
    }
  });
  return key;
}();

// Ending a hold takes Python code, which such a thread would keep from running.
bool has_the_gil() {
  static const auto check = reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, "PyGILState_Check"));
  return check && check();
}

void refuse_if_closed(int device, bool is_nested) {
  if (forked_from_driver()) {
    fail(OAKUM_NO_DEVICE, device,
         "This process was forked from one that had started the CUDA driver, so it cannot use a GPU. "
         "Fork before the first GPU work, or use the \"spawn\" start method.");
  }
  if (driver_is_closed() && !is_nested)
    fail(OAKUM_UNAVAILABLE, device, "The process is exiting, so the GPU can no longer be used.");
}

}  // namespace

Visitor& Visitor::take() {
  Visitor* found = first_visitor;
  while (found && found->is_taken.exchange(true)) found = found->next;
  if (!found) {
    found = new Visitor;
    found->next = first_visitor;
    while (!first_visitor.compare_exchange_weak(found->next, found)) {
    }
  }
  pthread_setspecific(thread_end, found);
  return *(own = found);
}

bool Visitor::enter_slowly(bool heeds_hold) {
  for (unsigned seen = obstacles;; seen = obstacles) {
    const bool is_kept_out =
        (seen & kAway) || (heeds_hold && (seen & kHeld) && !(holder == this && holder_may_enter));
    if (!is_kept_out && !(seen & kMoving)) break;
    depth = 0;
    if (is_kept_out || forked_from_driver()) return false;
    obstacles.wait(seen);
    depth = 1;
  }
  if (set_context) std::exchange(set_context, nullptr)(context);
  return true;
}

void Visitor::enter() {
  while (!enter_if_present()) {
    refuse_if_closed(kNoParticularDevice, true);
    const unsigned seen = obstacles;
    if (seen & kHeld) {
      if (holder == this || has_the_gil()) {
        hold_has_refused = true;
        fail(OAKUM_UNAVAILABLE, kNoParticularDevice, "A thread used the GPU while its service was asleep.");
      }
      obstacles.wait(seen);
    } else if (seen & kAway) {
      end_absence.load()();
    }
  }
}

DriverVisit::DriverVisit(int device) : visitor_(Visitor::current()) {
  const bool is_nested = visitor_.depth.load(std::memory_order_relaxed) > 0;
  if (driver_is_closed()) refuse_if_closed(device, is_nested);
  visitor_.enter();
  if (is_nested) return;
  visitor_.note_work();
  if (driver_is_closed()) [[unlikely]] {  // Exit may have looked for visitors just before we came in.
    visitor_.leave();
    refuse_if_closed(device, false);
  }
}

Inquiry::Inquiry() : visitor_(&Visitor::current()) {
  if (!visitor_->enter_if_present()) {
    visitor_ = nullptr;
  } else if (visitor_->depth == 1 && driver_is_closed()) {
    std::exchange(visitor_, nullptr)->leave();
  }
}

Inquiry::~Inquiry() {
  if (visitor_) visitor_->leave();
}

bool await_other_visitors(double patience) {
  const double deadline = seconds_now() + patience;
  for (Visitor* each = first_visitor; each; each = each->next) {
    while (each != Visitor::own && each->depth > 0) {
      if (seconds_now() > deadline) return false;
      pause_for(0.0002);
    }
  }
  return true;
}

bool exclude_others(Obstacle obstacle, double patience) {
  if (obstacle == kHeld) holder = &Visitor::current();
  for (const double deadline = seconds_now() + patience;; pause_for(kLongestExclusion)) {
    obstacles |= obstacle;
    if (await_other_visitors(kLongestExclusion)) return true;
    lift(obstacle);
    if (seconds_now() > deadline) return false;
  }
}

void lift(Obstacle obstacle) {
  obstacles &= ~obstacle;
  obstacles.notify_all();
}

bool take_work_marks() {
  bool any = false;
  for (Visitor* each = first_visitor; each; each = each->next) {
    if (!each->has_worked.exchange(false)) continue;
    any = true;
    if (each->depth > 0) each->note_work();  // Its work may not be queued yet.
  }
  return any;
}

bool has_work_marks() {
  bool any = false;
  for (Visitor* each = first_visitor; each; each = each->next) any |= each->has_worked;
  return any;
}

}  // namespace oakum
