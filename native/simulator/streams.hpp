// From stream handles to streams.
#pragma once

#include "call.hpp"

namespace oakum::sim {

// The default streams are those of the current context. The stream's context must not have faulted.
StreamState& stream_of(Stream handle);

// The same, for a call that queues device work: its context must be the current one.
StreamState& stream_for_work(Stream handle);

// Submits `task`, or adds it to the stream's capture and returns null.
WorkPtr enqueue(StreamState& stream, Task task);

void destroy_streams(Card& card);

}  // namespace oakum::sim
