// Tells when the work that was queued before some moment has finished, on every stream of a GPU.
//
// A free only reads the current stamp. A fence, recorded when somebody needs to know, ends that stamp, so
// one fence covers any number of frees, destroyed streams included.
#pragma once

#include <deque>
#include <memory>

#include "driver/captures.hpp"

namespace oakum {

using Stamp = std::uint64_t;

// Every method that is not const needs a Context::Scope.
class Timeline {
 public:
  // For host memory, which has no queued work: every stamp has passed.
  Timeline() : passed_(UINT64_MAX) {}
  Timeline(Context& context, Captures& captures) : context_(&context), captures_(&captures) {}

  Stamp now() const { return now_.load(); }
  bool has_passed(Stamp stamp) const { return stamp <= passed_.load(std::memory_order_acquire); }
  // Without a context-wide fence, only waiting reveals progress.
  bool can_poll() const { return !context_ || context_->api.CtxRecordEvent; }

  // Fences what is queued, and learns what has finished. Never waits.
  void poll();
  // Whether no graph capture is in progress. A fence would spoil it.
  bool can_wait();
  // Hold no lock. Gives another thread's capture a few seconds to end; false if a capture is still going on.
  [[nodiscard]] bool wait(Stamp stamp);
  // Makes later work on `stream` follow all that is queued now. False during a capture.
  bool put_behind_everything(cu::Stream stream);

 private:
  struct Fence {
    Stamp stamp;
    std::shared_ptr<cu::OpaqueEvent> event;  // Shared with those who wait for it.
  };

  void forget_old_context();
  Captures::Whose record_fence();
  void pass(Stamp stamp);

  Context* const context_ = nullptr;
  Captures* const captures_ = nullptr;
  std::atomic<Stamp> now_{1}, passed_{0};
  std::mutex mutex_;
  std::deque<Fence> fences_;
  std::uint64_t generation_ = 0;
};

}  // namespace oakum
