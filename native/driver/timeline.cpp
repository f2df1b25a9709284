#include "driver/timeline.hpp"

#include <algorithm>
#include <chrono>

namespace oakum {
namespace {

using Whose = Captures::Whose;

constexpr std::size_t kMostFencesToPoll = 64;
constexpr auto kLongestCaptureWait = std::chrono::seconds(5);

}  // namespace

void Timeline::pass(Stamp stamp) {
  if (stamp > passed_) passed_ = stamp;
  while (!fences_.empty() && fences_.front().stamp <= stamp) fences_.pop_front();
}

void Timeline::forget_old_context() {
  if (generation_ == context_->generation()) return;
  generation_ = context_->generation();
  if (!fences_.empty()) pass(fences_.back().stamp);  // Their work ended with their context.
}

Whose Timeline::record_fence() {
  std::unique_lock<std::mutex> no_new_capture;
  const Whose whose = captures_->in_progress(no_new_capture);
  if (whose != Whose::kNobodys) return whose;

  cu::Event event = nullptr;
  context_->check(context_->api.EventCreate(&event, cu::kEventDisableTiming), "cuEventCreate");
  const auto destroy = [context = context_, generation = generation_](cu::Event finished) {
    if (generation == context->generation()) context->api.EventDestroy(finished);
  };
  // The stamp ends first: whoever read it had queued their work by then, so the event follows that work.
  Fence fence{now_++, {event, destroy}};
  context_->check(context_->api.CtxRecordEvent(context_->handle(), event), "cuCtxRecordEvent");
  fences_.push_back(std::move(fence));
  return whose;
}

void Timeline::poll() {
  if (!context_ || !can_poll()) return;
  const std::lock_guard lock(mutex_);
  forget_old_context();
  if (fences_.size() < kMostFencesToPoll) record_fence();
  while (!fences_.empty()) {
    const cu::Result result = context_->api.EventQuery(fences_.front().event.get());
    if (result == cu::kNotReady) break;
    context_->check(result, "cuEventQuery");
    pass(fences_.front().stamp);
  }
}

bool Timeline::can_wait() { return !context_ || captures_->in_progress() == Whose::kNobodys; }

bool Timeline::wait(Stamp stamp) {
  const auto deadline = std::chrono::steady_clock::now() + kLongestCaptureWait;
  while (!has_passed(stamp)) {
    std::unique_lock lock(mutex_);
    forget_old_context();
    Whose whose = Whose::kNobodys;
    if (fences_.empty() || fences_.back().stamp < stamp) {
      whose = can_poll() ? record_fence() : captures_->in_progress();
    }
    if (whose != Whose::kNobodys) {
      lock.unlock();
      if (whose == Whose::kThisThreads || std::chrono::steady_clock::now() > deadline) return false;
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
      continue;
    }

    const Fence fence =
        can_poll() ? *std::ranges::lower_bound(fences_, stamp, {}, &Fence::stamp) : Fence{now_++, {}};
    lock.unlock();
    const cu::Api& api = context_->api;
    context_->check(fence.event ? api.EventSynchronize(fence.event.get()) : api.CtxSynchronize(),
                    "Waiting for the GPU");
    lock.lock();
    pass(fence.stamp);
  }
  return true;
}

bool Timeline::put_behind_everything(cu::Stream stream) {
  if (!can_poll()) return wait(now());
  poll();  // Clears away finished fences, which would otherwise pile up.
  const std::lock_guard lock(mutex_);
  if (record_fence() != Whose::kNobodys) return false;
  context_->check(context_->api.StreamWaitEvent(stream, fences_.back().event.get(), 0), "cuStreamWaitEvent");
  return true;
}

}  // namespace oakum
