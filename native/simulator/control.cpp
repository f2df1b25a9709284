#pragma GCC visibility push(default)
#include "control.h"
#pragma GCC visibility pop

#include <utility>

#include "contexts.hpp"
#include "streams.hpp"
#include "work.hpp"

namespace oakum::sim {
namespace {

// Controls are not driver calls: they are not counted, and work after a fork and during exit.
template <class Body>
auto control(const char* function, Body body) {
  std::lock_guard lock(machine().mutex);
  this_thread().function = function;
  if (this_thread().id == 0) this_thread().id = machine().new_id();
  try {
    return body();
  } catch (const Refusal& refusal) {
    misuse("the driver would refuse these arguments with error %d", refusal.error);
  }
}

Id hold_stream(void* handle, bool opens_when_awaited) {
  StreamState& stream = stream_of(static_cast<Stream>(handle));
  if (stream.capture != nullptr) misuse("the stream is capturing");
  return submit_gate(stream, opens_when_awaited);
}

// A misspelt name would make a test that cannot fail.
std::string known_function(const char* function) {
  std::string_view name = base_name(function);
  for (std::string_view library : {"cublas", "cublasLt", "cudnn", "cusolverDn", "cusparse"}) {
    if (!name.starts_with(library)) continue;
    for (std::string_view action : {"Create", "Destroy", "SetStream", "GetStream", "SetPointerMode",
                                    "GetPointerMode", "SetMathMode", "GetMathMode"}) {
      if (name.substr(library.size()) == action) return std::string(name);
    }
  }
  if (!is_driver_function(name)) misuse("the simulator has no function \"%s\"", function);
  return std::string(name);
}

std::uint64_t count_live(std::string_view kind, int device) {
  Machine& m = machine();
  std::uint64_t sum = 0;
  auto add = [&](const Card* card, std::uint64_t amount) {
    if (device < 0 || card->index == device) sum += amount;
  };
  auto over_cards = [&](auto Card::* field) {
    for (const Card& card : m.cards) add(&card, card.*field);
    for (const Card& card : m.created_contexts) add(&card, card.*field);
    return sum;
  };
  auto over_regions = [&](Region::Kind wanted, bool in_bytes) {
    for (const auto& [start, region] : m.regions) {
      if (region.kind == wanted) add(region.card, in_bytes ? region.size : 1);
    }
    return sum;
  };
  auto over_objects = [&](const auto& objects) {
    for (const auto& [handle, object] : objects) add(object.card, 1);
    return sum;
  };

  if (kind == "contexts") return over_cards(&Card::active);
  if (kind == "contexts_made") return over_cards(&Card::contexts_made);
  if (kind == "context_references") return over_cards(&Card::references);
  if (kind == "physical") return over_cards(&Card::physical);
  if (kind == "bytes") return over_cards(&Card::bytes);
  if (kind == "streams") return over_objects(m.streams);
  if (kind == "events") return over_objects(m.events);
  if (kind == "allocations") return over_regions(Region::kAllocation, false);
  if (kind == "mappings") return over_regions(Region::kMapping, false);
  if (kind == "managed") return over_regions(Region::kManaged, false);
  if (kind == "ordered") return over_regions(Region::kOrdered, false);
  if (kind == "host_page_bytes") return m.host_page_bytes;
  if (kind == "pinned") return over_regions(Region::kPinned, false);
  if (kind == "pinned_bytes") return over_regions(Region::kPinned, true);
  if (kind == "reservations") return m.reservations.size();
  if (kind == "graphs") return m.graphs.size();
  if (kind == "graph_execs") return m.graph_execs.size();
  if (kind == "user_objects") return m.live_user_objects;
  if (kind == "queued") {
    for (const WorkPtr& work : m.queued) add(work->card, 1);
    return sum;
  }
  if (kind != "cublas" && kind != "cublaslt" && kind != "cudnn" && kind != "cusolver" && kind != "cusparse") {
    misuse("\"%s\" is not a kind of object", std::string(kind).c_str());
  }
  for (const auto& [handle, library] : m.library_handles) add(library.card, library.kind == kind);
  return sum;
}

}  // namespace
}  // namespace oakum::sim

namespace sim = oakum::sim;

uint64_t oakum_sim_hold(void* stream) {
  return sim::control(__func__, [&] { return sim::hold_stream(stream, false); });
}

uint64_t oakum_sim_hold_until_awaited(void* stream) {
  return sim::control(__func__, [&] { return sim::hold_stream(stream, true); });
}

void oakum_sim_release(uint64_t gate) {
  sim::control(__func__, [&] {
    if (gate > sim::machine().last_id) sim::misuse("that is not a gate");
    sim::open_gate(gate);
  });
}

int oakum_sim_waiters(void) {
  return sim::control(__func__, [] { return sim::machine().waiters; });
}

void oakum_sim_fail(const char* function, uint64_t nth, int error) {
  sim::control(__func__, [&] {
    if (nth == 0 || error == 0) sim::misuse("neither the call's number nor the error may be 0");
    sim::machine().failures.push_back({function != nullptr ? sim::known_function(function) : "", nth, error});
  });
}

int oakum_sim_clear_failures(void) {
  return sim::control(__func__,
                      [] { return static_cast<int>(std::exchange(sim::machine().failures, {}).size()); });
}

uint64_t oakum_sim_calls(const char* function) {
  return sim::control(__func__, [&] {
    return function != nullptr ? sim::machine().calls[sim::known_function(function)]
                               : sim::machine().driver_calls;
  });
}

uint64_t oakum_sim_live(const char* kind, int device) {
  return sim::control(__func__, [&] {
    if (kind == nullptr) sim::misuse("the kind is null");
    if (device < -1 || device >= sim::config().gpus) sim::misuse("there is no GPU %d", device);
    return sim::count_live(kind, device);
  });
}

void oakum_sim_kill_context(int device, int error) {
  sim::control(__func__, [&] {
    sim::Card& card = sim::card_at(device);
    if (!card.active) sim::misuse("GPU %d has no context", device);
    if (error == 0) sim::misuse("the error may not be 0");
    if (card.fault == 0) card.fault = error;
    sim::advance();
  });
}
