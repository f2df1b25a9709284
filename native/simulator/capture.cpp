#include "capture.hpp"

#include <algorithm>
#include <utility>

#include "streams.hpp"

namespace oakum::sim {
namespace {

bool is_legacy(const StreamState& stream) { return &stream == &stream.card->legacy; }

bool holds_up_legacy(const Capture& capture, const Card& card) {
  return std::any_of(capture.streams.begin(), capture.streams.end(),
                     [&](const StreamState* stream) { return stream->card == &card && stream->blocking; });
}

template <class Test>
void spoil_each(Result error, Test in_the_way) {
  bool found = false;
  for (const auto& capture : machine().captures) {
    if (!in_the_way(*capture)) continue;
    capture->status = kCaptureStatusInvalidated;
    found = true;
  }
  require(!found, error);
}

void close_capture(std::shared_ptr<Capture> capture) {
  for (StreamState* stream : std::exchange(capture->streams, {})) {
    stream->capture = nullptr;
    stream->progress.clear();
  }
  capture->status = kCaptureStatusNone;
  std::erase(machine().captures, capture);
}

Result capture_outcome(const Capture& capture) {
  if (capture.mode != kCaptureModeRelaxed && capture.thread != this_thread().id)
    return kStreamCaptureWrongThread;
  if (capture.status == kCaptureStatusInvalidated) return kStreamCaptureInvalidated;
  return capture.origin->progress == capture.total ? kSuccess : kStreamCaptureUnjoined;
}

// Graphs have no nodes to point at here, so the list of dependencies is always empty.
void get_capture_info(Stream handle, int* status, Id* id, Graph* graph, void** nodes, std::size_t* count) {
  require(status != nullptr);
  StreamState& stream = stream_of(handle);
  if (is_legacy(stream)) {
    for (const auto& capture : machine().captures) {
      require(!holds_up_legacy(*capture, *stream.card), kStreamCaptureImplicit);
    }
  }
  *status = stream.capture != nullptr ? stream.capture->status : kCaptureStatusNone;
  if (*status != kCaptureStatusActive) return;
  give(id, stream.capture->id);
  give(graph, stream.capture->graph);
  give(nodes, nullptr);
  give(count, 0);
}

}  // namespace

void spoil(Capture& capture, Result error) {
  if (capture.status == kCaptureStatusActive) capture.status = kCaptureStatusInvalidated;
  throw Refusal{error};
}

void refuse_if_capturing(const StreamState& stream) {
  if (stream.capture != nullptr) spoil(*stream.capture, kStreamCaptureUnsupported);
}

void refuse_during_any_capture(const Card& card) {
  spoil_each(kStreamCaptureUnsupported,
             [&](const Capture& capture) { return capture.origin->card == &card; });
}

void refuse_implicit_dependency(const StreamState& stream) {
  if (!is_legacy(stream)) return;
  spoil_each(kStreamCaptureImplicit,
             [&](const Capture& capture) { return holds_up_legacy(capture, *stream.card); });
}

void refuse_unsafe_call() {
  const ThreadState& thread = this_thread();
  if (thread.capture_mode == kCaptureModeRelaxed) return;
  spoil_each(kStreamCaptureUnsupported, [&](const Capture& capture) {
    if (capture.thread == thread.id) return capture.mode != kCaptureModeRelaxed;
    return capture.mode == kCaptureModeGlobal && thread.capture_mode == kCaptureModeGlobal;
  });
}

void capture_task(StreamState& stream, Task task) {
  Capture& capture = *stream.capture;
  require_unspoiled(capture);
  machine().graphs.at(capture.graph).tasks.push_back(std::move(task));
  stream.progress[stream.id] = ++capture.total[stream.id];
}

void join_capture(StreamState& stream, const EventState& event) {
  Capture& capture = *event.capture;
  require(capture.status != kCaptureStatusNone);
  require_unspoiled(capture);
  if (is_legacy(stream)) spoil(capture, kStreamCaptureImplicit);
  if (stream.capture != nullptr && stream.capture != event.capture) {
    stream.capture->status = kCaptureStatusInvalidated;
    spoil(capture, kStreamCaptureMerge);
  }
  stream.capture = event.capture;
  capture.streams.insert(&stream);
  for (auto [id, count] : event.progress) stream.progress[id] = std::max(stream.progress[id], count);
}

void leave_capture(StreamState& stream) {
  if (stream.capture == nullptr) return;
  if (stream.capture->origin == &stream) {
    machine().graphs.erase(stream.capture->graph);
    close_capture(stream.capture);
  } else {
    stream.capture->streams.erase(&stream);
    stream.capture = nullptr;
  }
}

DRIVER_FUNCTION(10010, cuStreamBeginCapture_v2, Stream handle, int mode) {
  return call(__func__, [&] {
    Machine& m = machine();
    require(mode >= kCaptureModeGlobal && mode <= kCaptureModeRelaxed);
    StreamState& stream = stream_of(handle);
    require(!is_legacy(stream), kStreamCaptureUnsupported);
    require(stream.capture == nullptr, kIllegalState);
    auto graph = m.new_handle<Graph>();
    m.graphs[graph].card = stream.card;
    stream.capture = std::make_shared<Capture>(Capture{m.new_id(), this_thread().id, mode, &stream, graph});
    stream.capture->streams.insert(&stream);
    m.captures.push_back(stream.capture);
  });
}

DRIVER_FUNCTION(10000, cuStreamEndCapture, Stream handle, Graph* graph) {
  return call(__func__, [&] {
    StreamState& stream = stream_of(handle);
    give(graph, nullptr);
    std::shared_ptr<Capture> capture = stream.capture;
    require(capture != nullptr, kIllegalState);
    if (capture->origin != &stream) spoil(*capture, kStreamCaptureUnmatched);
    Result outcome = capture_outcome(*capture);
    close_capture(capture);
    if (outcome != kSuccess || graph == nullptr) machine().graphs.erase(capture->graph);
    require(outcome == kSuccess, outcome);
    give(graph, capture->graph);
  });
}

DRIVER_FUNCTION(10000, cuStreamIsCapturing, Stream handle, int* status) {
  return call(__func__, [&] { get_capture_info(handle, status, nullptr, nullptr, nullptr, nullptr); });
}

DRIVER_FUNCTION(10010, cuStreamGetCaptureInfo, Stream handle, int* status, Id* id) {
  return call(__func__, [&] { get_capture_info(handle, status, id, nullptr, nullptr, nullptr); });
}

DRIVER_FUNCTION(11030, cuStreamGetCaptureInfo_v2, Stream handle, int* status, Id* id, Graph* graph,
                void** nodes, std::size_t* count) {
  return call(__func__, [&] { get_capture_info(handle, status, id, graph, nodes, count); });
}

DRIVER_FUNCTION(12030, cuStreamGetCaptureInfo_v3, Stream handle, int* status, Id* id, Graph* graph,
                void** nodes, void** edges, std::size_t* count) {
  return call(__func__, [&] {
    get_capture_info(handle, status, id, graph, nodes, count);
    give(edges, nullptr);
  });
}

DRIVER_FUNCTION(10010, cuThreadExchangeStreamCaptureMode, int* mode) {
  return call(__func__, [&] {
    require(mode != nullptr && *mode >= kCaptureModeGlobal && *mode <= kCaptureModeRelaxed);
    std::swap(*mode, this_thread().capture_mode);
  });
}

}  // namespace oakum::sim
