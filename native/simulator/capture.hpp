// Graph capture, and the calls that spoil one. Each `refuse_` function invalidates the captures in its way.
#pragma once

#include "call.hpp"

namespace oakum::sim {

// Invalidates `capture`, unless it has ended, and refuses the call with `error`.
[[noreturn]] void spoil(Capture& capture, Result error);

inline void require_unspoiled(const Capture& capture) {
  require(capture.status != kCaptureStatusInvalidated, kStreamCaptureInvalidated);
}

void refuse_if_capturing(const StreamState& stream);
void refuse_during_any_capture(const Card& card);
// For use of the legacy stream while a blocking stream captures.
void refuse_implicit_dependency(const StreamState& stream);
// For calls that may wait for the device, which the capture modes allow or forbid.
void refuse_unsafe_call();

void capture_task(StreamState& stream, Task task);
// Makes `stream` wait for an event that was recorded in a capture, which draws it into that capture.
void join_capture(StreamState& stream, const EventState& event);
// For a stream that is being destroyed.
void leave_capture(StreamState& stream);

}  // namespace oakum::sim
