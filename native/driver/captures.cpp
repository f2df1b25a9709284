#include "driver/captures.hpp"

#include <algorithm>

#include "core/error.hpp"
#include "core/text.hpp"

namespace oakum {
namespace {

using GoneFlag = std::shared_ptr<std::atomic<bool>>;

// Runs on a thread of the driver, and may not call it.
void note_graph_gone(void* flag) { **std::unique_ptr<GoneFlag>(static_cast<GoneFlag*>(flag)) = true; }

bool has_this_thread(const std::vector<std::thread::id>& threads) {
  return std::ranges::find(threads, std::this_thread::get_id()) != threads.end();
}

}  // namespace

StreamIdentity Captures::identify(cu::Stream stream) {
  if (is_legacy(stream)) return {};  // It cannot be captured.
  const cu::Api& api = context_.api;
  cu::Context owner = nullptr;
  const cu::Result known = api.StreamGetCtx(stream, &owner);
  if (is_fatal(known)) context_.check(known, "cuStreamGetCtx");
  if (known != cu::kSuccess || owner != context_.handle()) {
    refuse("The stream ", static_cast<const void*>(stream), " does not belong to ",
           device_name(context_.index), ". It is another device's, or has been destroyed.");
  }

  int status = cu::kCaptureStatusNone;
  cu::Api::Id id = 0;
  cu::Graph graph = nullptr;
  context_.check(api.StreamGetCaptureInfo(stream, &status, &id, &graph, nullptr, nullptr),
                 "cuStreamGetCaptureInfo");
  if (status == cu::kCaptureStatusNone) {  // Asking for the id of a capturing stream would spoil the capture.
    context_.check(api.StreamGetId(stream, &id), "cuStreamGetId");
    return {id, stream, nullptr};
  }
  if (status != cu::kCaptureStatusActive) {
    refuse("The stream's graph capture has failed. End the capture before using the stream again.");
  }

  const std::lock_guard lock(mutex_);
  auto capture = std::ranges::find(captures_, id, &Capture::id);
  if (capture == captures_.end()) {
    capture = captures_.insert(capture, join_capture(stream, id, graph));
    ++count_;
    context_.alerts |= Context::kCapturing;
  }
  if (!has_this_thread(capture->threads)) capture->threads.push_back(std::this_thread::get_id());
  const auto part = std::ranges::find(capture->streams, stream, &StreamIdentity::handle);
  if (part != capture->streams.end()) return *part;
  return capture->streams.emplace_back(StreamIdentity{next_key_++, stream, capture->graph});
}

Captures::Capture Captures::join_capture(cu::Stream stream, cu::Api::Id id, cu::Graph graph) {
  const cu::Api& api = context_.api;
  const auto gone = std::make_shared<std::atomic<bool>>(false);
  auto flag = std::make_unique<GoneFlag>(gone);
  cu::UserObject object = nullptr;
  context_.check(
      api.UserObjectCreate(&object, flag.get(), note_graph_gone, 1, cu::kUserObjectNoDestructorSync),
      "cuUserObjectCreate");
  flag.release();
  const cu::Result retained = api.GraphRetainUserObject(graph, object, 1, cu::kGraphUserObjectMove);
  if (retained != cu::kSuccess) api.UserObjectRelease(object, 1);
  context_.check(retained, "cuGraphRetainUserObject");

  cu::Stream witness = nullptr;
  cu::Event link = nullptr;
  context_.check(api.StreamCreate(&witness, cu::kStreamNonBlocking), "cuStreamCreate");
  cu::Result result = api.EventCreate(&link, cu::kEventDisableTiming);
  if (result == cu::kSuccess) result = api.EventRecord(link, stream);
  if (result == cu::kSuccess) result = api.StreamWaitEvent(witness, link, 0);
  if (link) api.EventDestroy(link);
  if (result != cu::kSuccess) api.StreamDestroy(witness);
  context_.check(result, "Joining a graph capture");
  return {id, context_.generation(), witness, gone, {}, {}};
}

void Captures::forget_ended() {
  std::erase_if(captures_, [&](const Capture& capture) {
    if (capture.generation != context_.generation()) return true;
    int status = cu::kCaptureStatusActive;  // If the driver cannot say, holding on is the safe side.
    if (context_.api.StreamIsCapturing(capture.witness, &status) != cu::kSuccess) return false;
    if (status == cu::kCaptureStatusNone) context_.api.StreamDestroy(capture.witness);
    return status == cu::kCaptureStatusNone;
  });
  if (captures_.empty()) context_.alerts &= ~Context::kCapturing;
}

void Captures::expect() {
  const std::lock_guard lock(mutex_);
  expected_.push_back(std::this_thread::get_id());
}

void Captures::stop_expecting(std::thread::id thread) {
  const std::lock_guard lock(mutex_);
  expected_.erase(std::ranges::find(expected_, thread));
}

Captures::Whose Captures::in_progress(std::unique_lock<std::mutex>& lock) {
  lock = std::unique_lock(mutex_);
  forget_ended();
  if (has_this_thread(expected_) || std::ranges::any_of(captures_, has_this_thread, &Capture::threads)) {
    return Whose::kThisThreads;
  }
  // The legacy stream gives away captures that we never met, if they are of blocking streams.
  int status = cu::kCaptureStatusNone;
  const bool any = !captures_.empty() || !expected_.empty() ||
                   context_.api.StreamIsCapturing(nullptr, &status) == cu::kStreamCaptureImplicit;
  return any ? Whose::kAnotherThreads : Whose::kNobodys;
}

Captures::Whose Captures::in_progress() {
  std::unique_lock<std::mutex> lock;
  return in_progress(lock);
}

std::vector<GraphGone> Captures::graphs_using(cu::Stream stream, bool is_older) {
  const std::lock_guard lock(mutex_);
  forget_ended();
  std::vector<GraphGone> graphs;
  for (const Capture& capture : captures_) {
    if (is_older || has_this_thread(capture.threads) ||
        std::ranges::count(capture.streams, stream, &StreamIdentity::handle)) {
      graphs.push_back(capture.graph);
    }
  }
  return graphs;
}

}  // namespace oakum
