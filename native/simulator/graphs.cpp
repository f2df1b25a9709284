// Captured graphs, and the user objects that live as long as they can run.
#include "contexts.hpp"
#include "memory.hpp"
#include "streams.hpp"
#include "work.hpp"

namespace oakum::sim {
namespace {

// The capture that is still building `graph`, or null.
const Capture* builder_of(Graph graph) {
  for (const auto& capture : machine().captures) {
    if (capture->graph == graph) return capture.get();
  }
  return nullptr;
}

GraphState& graph_of(Graph graph) {
  require(graph != nullptr);
  return find_live(machine().graphs, graph, "graph");
}

GraphState& finished_graph(Graph graph) {
  require(builder_of(graph) == nullptr, kIllegalState);
  return graph_of(graph);
}

void release_user_object(UserObject handle, unsigned count) {
  UserObjectState& object = find_live(machine().user_objects, handle, "user object");
  if (count > object.references) misuse("the caller does not own %u references to the user object", count);
  object.references -= count;
  if (object.references == 0) machine().user_objects.erase(handle);
}

void check_still_mapped(const GraphState& graph) {
  for (const Task& task : graph.tasks) {
    for (Range range : task.touches) {
      if (!can_access(*graph.card, range, kAccessRead)) {
        misuse("the graph uses the %zu bytes at %#llx, which were freed or unmapped", range.size,
               range.start);
      }
    }
  }
}

}  // namespace

DRIVER_FUNCTION(11040, cuGraphInstantiateWithFlags, GraphExec* exec, Graph graph, unsigned long long flags) {
  return call(__func__, [&] {
    require(exec != nullptr);
    require(flags == 0, kNotSupported);
    current_card();
    GraphState& source = finished_graph(graph);
    check_current(*source.card, "the graph");
    *exec = machine().new_handle<GraphExec>();
    machine().graph_execs.emplace(*exec, source);
  });
}

DRIVER_FUNCTION(10000, cuGraphLaunch, GraphExec exec, Stream handle) {
  return call(__func__, [&] {
    StreamState& stream = stream_for_work(handle);
    GraphState& graph = find_live(machine().graph_execs, exec, "executable graph");
    check_current(*graph.card, "the graph");
    require(stream.capture == nullptr, kStreamCaptureUnsupported);
    check_still_mapped(graph);
    for (const Task& task : graph.tasks) enqueue(stream, task);
    enqueue(stream, {[kept_until_now = graph.user_objects] {}});
  });
}

DRIVER_FUNCTION(10000, cuGraphDestroy, Graph graph) {
  return call(__func__, [&] {
    finished_graph(graph);
    machine().graphs.erase(graph);
  });
}

DRIVER_FUNCTION(10000, cuGraphExecDestroy, GraphExec exec) {
  return call(__func__, [&] {
    require(exec != nullptr);
    find_live(machine().graph_execs, exec, "executable graph");
    machine().graph_execs.erase(exec);
  });
}

DRIVER_FUNCTION(11030, cuUserObjectCreate, UserObject* handle, void* data, HostFunction destroy,
                unsigned references, unsigned flags) {
  return call(__func__, [&] {
    Machine& m = machine();
    require(handle != nullptr && destroy != nullptr && references > 0 &&
            flags == kUserObjectNoDestructorSync);
    std::shared_ptr<void> life(data, [destroy](void* pointer) {
      run_outside([=] { destroy(pointer); }, [] { --machine().live_user_objects; });
    });
    *handle = m.new_handle<UserObject>();
    m.user_objects.emplace(*handle, UserObjectState{std::move(life), references});
    ++m.live_user_objects;
  });
}

DRIVER_FUNCTION(11030, cuUserObjectRetain, UserObject handle, unsigned count) {
  return call(__func__, [&] {
    require(count > 0);
    find_live(machine().user_objects, handle, "user object").references += count;
  });
}

DRIVER_FUNCTION(11030, cuUserObjectRelease, UserObject handle, unsigned count) {
  return call(__func__, [&] {
    require(count > 0);
    release_user_object(handle, count);
  });
}

DRIVER_FUNCTION(11030, cuGraphRetainUserObject, Graph graph, UserObject handle, unsigned count,
                unsigned flags) {
  return call(__func__, [&] {
    require(count > 0 && flags <= kGraphUserObjectMove);
    graph_of(graph).user_objects.push_back(find_live(machine().user_objects, handle, "user object").life);
    if (flags == kGraphUserObjectMove) release_user_object(handle, count);
  });
}

}  // namespace oakum::sim
