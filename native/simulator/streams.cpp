#include "streams.hpp"

#include "capture.hpp"
#include "contexts.hpp"
#include "memory_pools.hpp"
#include "work.hpp"

namespace oakum::sim {
namespace {

void create_stream(Stream* handle, unsigned flags) {
  Machine& m = machine();
  require(handle != nullptr && flags <= kStreamNonBlocking);
  Card& card = current_card();
  // Like the real driver, this reuses a destroyed stream's handle at once.
  if (m.spare_streams.empty()) m.spare_streams.push_back(m.new_handle<Stream>());
  *handle = m.spare_streams.back();
  m.spare_streams.pop_back();
  m.streams.emplace(*handle, StreamState{&card, m.new_id(), flags != kStreamNonBlocking});
}

void destroy_stream(Stream handle) {
  Machine& m = machine();
  leave_capture(m.streams.at(handle));
  m.streams.erase(handle);
  m.spare_streams.push_back(handle);
}

// What a query or a wait on this stream is about.
std::vector<WorkPtr> awaited_work(StreamState& stream) {
  refuse_if_capturing(stream);
  refuse_implicit_dependency(stream);
  refuse_unsafe_call();
  return work_ahead(stream);
}

void get_stream_context(Stream handle, Context* context) {
  require(context != nullptr);
  *context = reinterpret_cast<Context>(stream_of(handle).card);
}

}  // namespace

StreamState& stream_of(Stream handle) {
  auto value = reinterpret_cast<std::uintptr_t>(handle);
  if (value == 0) value = this_thread().null_is_per_thread ? kStreamPerThread : kStreamLegacy;
  if (value == kStreamLegacy) return current_card().legacy;
  if (value == kStreamPerThread) {
    Card& card = current_card();
    return card.per_thread.try_emplace(this_thread().id, StreamState{&card, machine().new_id(), true})
        .first->second;
  }
  StreamState& stream = find_live(machine().streams, handle, "stream");
  require_healthy(*stream.card);
  return stream;
}

StreamState& stream_for_work(Stream handle) {
  StreamState& stream = stream_of(handle);
  check_not_foreign(*stream.card, "the stream");
  current_card();
  return stream;
}

WorkPtr enqueue(StreamState& stream, Task task) {
  if (stream.capture != nullptr) {
    capture_task(stream, std::move(task));
    return nullptr;
  }
  refuse_implicit_dependency(stream);
  return submit(stream, std::move(task));
}

void destroy_streams(Card& card) {
  std::vector<Stream> handles;
  for (auto& [handle, stream] : machine().streams) {
    if (stream.card == &card) handles.push_back(handle);
  }
  for (Stream handle : handles) destroy_stream(handle);
  for (auto& [thread, stream] : card.per_thread) leave_capture(stream);
  card.per_thread.clear();
}

DRIVER_FUNCTION(2000, cuStreamCreate, Stream* handle, unsigned flags) {
  return call(__func__, [&] { create_stream(handle, flags); });
}

DRIVER_FUNCTION(5050, cuStreamCreateWithPriority, Stream* handle, unsigned flags, int) {
  return call(__func__, [&] { create_stream(handle, flags); });
}

DRIVER_FUNCTION(4000, cuStreamDestroy_v2, Stream handle) {
  return call(__func__, [&] {
    require(reinterpret_cast<std::uintptr_t>(handle) > kStreamPerThread, kInvalidHandle);
    check_not_foreign(*stream_of(handle).card, "the stream");
    destroy_stream(handle);
  });
}

DRIVER_FUNCTION(12000, cuStreamGetId, Stream handle, unsigned long long* id) {
  return call(__func__, [&] {
    require(id != nullptr);
    StreamState& stream = stream_of(handle);
    refuse_if_capturing(stream);
    *id = stream.id;
  });
}

DRIVER_FUNCTION(5050, cuStreamGetFlags, Stream handle, unsigned* flags) {
  return call(__func__, [&] {
    require(flags != nullptr);
    *flags = stream_of(handle).blocking ? 0 : kStreamNonBlocking;
  });
}

DRIVER_FUNCTION(9020, cuStreamGetCtx, Stream handle, Context* context) {
  return call(__func__, [&] { get_stream_context(handle, context); });
}

DRIVER_FUNCTION(12050, cuStreamGetCtx_v2, Stream handle, Context* context, void** green_context) {
  return call(__func__, [&] {
    get_stream_context(handle, context);
    give(green_context, nullptr);
  });
}

DRIVER_FUNCTION(12080, cuStreamGetDevice, Stream handle, Device* device) {
  return call(__func__, [&] {
    require(device != nullptr);
    *device = stream_of(handle).card->index;
  });
}

DRIVER_FUNCTION(2000, cuStreamQuery, Stream handle) {
  return call(__func__, [&] { require(awaited_work(stream_of(handle)).empty(), kNotReady); });
}

DRIVER_FUNCTION(2000, cuStreamSynchronize, Stream handle) {
  return call(__func__, [&] {
    StreamState& stream = stream_of(handle);
    Card& card = *stream.card;
    wait_for(awaited_work(stream));
    require_healthy(card);
    trim_pools(card);
  });
}

DRIVER_FUNCTION(10000, cuLaunchHostFunc, Stream handle, HostFunction function, void* data) {
  return call(__func__, [&] {
    require(function != nullptr);
    enqueue(stream_of(handle), {.run = [=] { function(data); }, .slow = true});
  });
}

}  // namespace oakum::sim
