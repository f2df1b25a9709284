// Hooks that tell the pool of every graph capture, which its fences would otherwise spoil.
#include "api/presence.hpp"
#include "front/hooks.hpp"

namespace oakum::front {
namespace {

struct Underway {
  cu::Stream stream;
  std::thread::id thread;
  Gpu* gpu;
};

std::mutex underway_mutex;
std::vector<Underway>& underway = *new std::vector<Underway>;

cu::Stream per_thread(cu::Stream stream) {
  return stream ? stream : reinterpret_cast<cu::Stream>(cu::kStreamPerThread);
}

// What the pool cannot learn about a capture is no reason to refuse the capture.
template <typename Step>
void if_possible(Step step) {
  try {
    step();
  } catch (const Error&) {
  }
}

template <typename Call>
cu::Result begin_capture(cu::Stream stream, Call call) {
  const auto announced = [&] {
    const std::optional<int> index = is_legacy(stream) ? std::nullopt : gpu_of(stream);
    if (!index) return call();
    Gpu& gpu = Gpu::at(*index);
    // A pool with no memory has nothing to fence and nothing that a graph could use.
    const bool has_memory = figures_of(*index).peak > 0;
    if (has_memory) {
      if_possible([&] {
        const Context::Scope scope(gpu.context);
        gpu.timeline.poll();
      });
    }
    gpu.captures.expect();
    const cu::Result result = call();
    if (result != cu::kSuccess) return gpu.captures.stop_expecting(), result;
    if (has_memory) if_possible([&] { gpu.note_capture(stream); });
    const std::lock_guard lock(underway_mutex);
    underway.push_back({stream, std::this_thread::get_id(), &gpu});
    ++captures_under_way;
    return result;
  };
  return hooked(announced, call);
}

template <typename Call>
cu::Result end_capture(cu::Stream stream, Call call) {
  const auto announced = [&] {
    const cu::Result result = call();
    const std::lock_guard lock(underway_mutex);
    const auto capture = std::ranges::find_if(underway, [&](const Underway& each) {
      return each.stream == stream && (!is_per_thread(stream) || each.thread == std::this_thread::get_id());
    });
    if (capture == underway.end()) return result;
    // A refused call may or may not have ended it.
    int status = cu::kCaptureStatusNone;
    if (result != cu::kSuccess) capture->gpu->context.api.StreamIsCapturing(stream, &status);
    if (status == cu::kCaptureStatusNone) {
      capture->gpu->captures.stop_expecting(capture->thread);
      underway.erase(capture);
      --captures_under_way;
    }
    return result;
  };
  return hooked(announced, call);
}

}  // namespace

cu::Result cuStreamBeginCapture_v2(cu::Stream stream, int mode) {
  return begin_capture(stream, [&] { return NEXT(cuStreamBeginCapture_v2)(stream, mode); });
}

cu::Result cuStreamBeginCapture_v2_ptsz(cu::Stream stream, int mode) {
  return begin_capture(per_thread(stream), [&] { return NEXT(cuStreamBeginCapture_v2_ptsz)(stream, mode); });
}

cu::Result cuStreamBeginCaptureToGraph(cu::Stream stream, cu::Graph graph, const void* nodes,
                                       const void* edges, std::size_t count, int mode) {
  return begin_capture(
      stream, [&] { return NEXT(cuStreamBeginCaptureToGraph)(stream, graph, nodes, edges, count, mode); });
}

cu::Result cuStreamBeginCaptureToGraph_ptsz(cu::Stream stream, cu::Graph graph, const void* nodes,
                                            const void* edges, std::size_t count, int mode) {
  return begin_capture(per_thread(stream), [&] {
    return NEXT(cuStreamBeginCaptureToGraph_ptsz)(stream, graph, nodes, edges, count, mode);
  });
}

cu::Result cuStreamEndCapture(cu::Stream stream, cu::Graph* graph) {
  return end_capture(stream, [&] { return NEXT(cuStreamEndCapture)(stream, graph); });
}

cu::Result cuStreamEndCapture_ptsz(cu::Stream stream, cu::Graph* graph) {
  return end_capture(per_thread(stream), [&] { return NEXT(cuStreamEndCapture_ptsz)(stream, graph); });
}

}  // namespace oakum::front
