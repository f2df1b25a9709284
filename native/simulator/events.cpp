// Events, which mark a point in a stream or in a capture.
#include "capture.hpp"
#include "contexts.hpp"
#include "memory_pools.hpp"
#include "streams.hpp"
#include "work.hpp"

namespace oakum::sim {
namespace {

EventState& event_of(Event handle) {
  EventState& event = find_live(machine().events, handle, "event");
  require_healthy(*event.card);
  return event;
}

// What a query or a wait on this event is about. Null if it was never recorded.
WorkPtr recorded_work(const EventState& event) {
  if (event.capture != nullptr) spoil(*event.capture, kCapturedEvent);
  refuse_unsafe_call();
  return event.work;
}

}  // namespace

DRIVER_FUNCTION(2000, cuEventCreate, Event* handle, unsigned flags) {
  return call(__func__, [&] {
    require(handle != nullptr && flags < 8);
    Card& card = current_card();
    *handle = machine().new_handle<Event>();
    machine().events.emplace(*handle, EventState{&card});
  });
}

DRIVER_FUNCTION(4000, cuEventDestroy_v2, Event handle) {
  return call(__func__, [&] {
    check_not_foreign(*event_of(handle).card, "the event");
    machine().events.erase(handle);
  });
}

DRIVER_FUNCTION(2000, cuEventRecord, Event handle, Stream stream_handle) {
  return call(__func__, [&] {
    EventState& event = event_of(handle);
    StreamState& stream = stream_of(stream_handle);
    if (event.card != stream.card) {
      misuse("wrong context: the event belongs to GPU %d, and the stream to GPU %d", event.card->index,
             stream.card->index);
    }
    if (stream.capture != nullptr) {
      require_unspoiled(*stream.capture);
      event = {stream.card, nullptr, stream.capture, stream.progress};
    } else {
      event = {stream.card, enqueue(stream, {})};
    }
  });
}

DRIVER_FUNCTION(2000, cuEventQuery, Event handle) {
  return call(__func__, [&] {
    WorkPtr work = recorded_work(event_of(handle));
    require(work == nullptr || work->done, kNotReady);
  });
}

DRIVER_FUNCTION(2000, cuEventSynchronize, Event handle) {
  return call(__func__, [&] {
    if (WorkPtr work = recorded_work(event_of(handle))) {
      wait_for({work});
      require_healthy(*work->card);
      trim_pools(*work->card);
    }
  });
}

DRIVER_FUNCTION(3020, cuStreamWaitEvent, Stream stream_handle, Event handle, unsigned flags) {
  return call(__func__, [&] {
    require(flags == 0, kNotSupported);
    StreamState& stream = stream_of(stream_handle);
    EventState& event = event_of(handle);
    if (event.capture != nullptr) {
      join_capture(stream, event);
    } else if (event.work != nullptr) {
      if (stream.capture != nullptr) spoil(*stream.capture, kStreamCaptureIsolation);
      refuse_implicit_dependency(stream);
      submit(stream, {}, event.work);
    }
  });
}

}  // namespace oakum::sim
