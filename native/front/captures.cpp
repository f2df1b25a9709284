// Hooks that tell the pool of every graph capture, which its fences would otherwise spoil.
#include "api/presence.hpp"
#include "front/allocations.hpp"

namespace oakum::front {
namespace {

struct Underway {
  cu::Stream stream;
  cu::Context context;
  std::thread::id thread;
  Gpu* gpu;
};

std::mutex underway_mutex;
std::vector<Underway>& underway = *new std::vector<Underway>;

// Hold the mutex.
template <typename Test>
void forget_if(Test has_ended) {
  captures_under_way -= static_cast<int>(std::erase_if(underway, [&](const Underway& each) {
    if (!has_ended(each)) return false;
    each.gpu->captures.stop_expecting(each.thread);
    return true;
  }));
}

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
    check_primary_context(*index);  // So that its reset is noticed.
    const cu::Context context = context_of(stream);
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
    underway.push_back({stream, context, std::this_thread::get_id(), &gpu});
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
    forget_if([&](const Underway& each) {
      if (each.stream != stream || (is_per_thread(stream) && each.thread != std::this_thread::get_id()))
        return false;
      // A refused call may or may not have ended it.
      int status = cu::kCaptureStatusNone;
      if (result != cu::kSuccess) each.gpu->context.api.StreamIsCapturing(stream, &status);
      return status == cu::kCaptureStatusNone;
    });
    return result;
  };
  return hooked(announced, call);
}

}  // namespace

void forget_captures(cu::Context context) {
  const std::lock_guard lock(underway_mutex);
  forget_if([&](const Underway& each) { return each.context == context; });
}

cu::Result cuStreamDestroy_v2(cu::Stream stream) {
  const auto call = [&] { return NEXT(cuStreamDestroy_v2)(stream); };
  const auto noted = [&] {
    const std::lock_guard lock(underway_mutex);  // First, since a new stream may get the handle at once.
    const cu::Result result = call();
    if (result == cu::kSuccess) forget_if([&](const Underway& each) { return each.stream == stream; });
    return result;
  };
  return captures_under_way > 0 ? hooked(noted, call) : call();
}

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
