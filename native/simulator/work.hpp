// The order in which queued work runs.
#pragma once

#include "call.hpp"

namespace oakum::sim {

// Puts `task` at the end of `stream`, and behind `after` too. It runs now if nothing is in its way.
WorkPtr submit(StreamState& stream, Task task, WorkPtr after = nullptr);
// Work on no stream, which is done once all of `after` is.
WorkPtr join(Card& card, std::vector<WorkPtr> after);

Id submit_gate(StreamState& stream, bool opens_when_awaited);
// With 0, all of them.
void open_gate(Id gate);

// What new work on `stream` would have to wait for.
std::vector<WorkPtr> work_ahead(const StreamState& stream);
std::vector<WorkPtr> all_work(const Card& card);

// Lets go of the lock meanwhile, so any handle may be gone afterwards.
void wait_for(const std::vector<WorkPtr>& work);

// Runs whatever can run, and drops the work of faulted contexts.
void advance();

// Runs `callback` on a new thread, where driver calls are misuse, and then `finish` under the lock.
void run_outside(std::function<void()> callback, std::function<void()> finish);

// It is misuse if queued work touches `range`.
void check_idle(Range range);

}  // namespace oakum::sim
