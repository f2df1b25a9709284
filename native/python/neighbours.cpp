// Python's side of leaving the card, and of neighbours.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "api/leaving.hpp"
#include "api/presence.hpp"
#include "api/watcher.hpp"
#include "driver/nvml.hpp"
#include "gate/stubs.hpp"
#include "neighbours/shortage.hpp"
#include "python/bridge.hpp"

namespace oakum::python {
namespace {

using namespace nb::literals;
using namespace neighbours;

constexpr double kHoldPatience = 1;

template <std::size_t kSize>
void bind_text(nb::class_<Entry>& type, const char* name, Text<kSize> Entry::* field) {
  type.def_prop_rw(
      name, [field](const Entry& entry) { return to_text((entry.*field).str()); },
      [field](Entry& entry, const std::string& text) { entry.*field = {text}; });
}

void bind_entries(nb::module_& module) {
  nb::enum_<Role>(module, "Role")
      .value("program", Role::kProgram)
      .value("service", Role::kService)
      .value("worker", Role::kWorker)
      .value("allocation", Role::kAllocation)
      .value("returning", Role::kReturn)
      .value("waking", Role::kWake)
      .value("measuring", Role::kMeasuring)
      .value("starting", Role::kStarting);
  nb::enum_<State>(module, "Whereabouts")
      .value("present", State::kPresent)
      .value("parked", State::kParked)
      .value("leaving", State::kLeaving)
      .value("away", State::kAway)
      .value("arriving", State::kArriving)
      .value("waiting", State::kWaiting)
      .value("taking", State::kTaking);
  nb::class_<Entry> entry(module, "Entry");
  entry.def(nb::init<>());
#define FIELD(name) entry.def_rw(#name, &Entry::name)
  // clang-format off
  FIELD(id); FIELD(group); FIELD(role); FIELD(state); FIELD(pid); FIELD(has_idle); FIELD(on_card);
  FIELD(weights); FIELD(on_host); FIELD(updated); FIELD(since); FIELD(quiet_since); FIELD(swap_seconds);
  // clang-format on
#undef FIELD
  bind_text(entry, "card", &Entry::card);
  bind_text(entry, "name", &Entry::name);
  bind_text(entry, "obstacle", &Entry::obstacle);

  nb::class_<Listing>(module, "Listing")
      .def("__init__", [](Listing* self) { new (self) Listing(true); })
      .def_ro("id", &Listing::id)
      .def_prop_ro("pipe", &Listing::pipe)
      .def("publish", &Listing::publish)
      .def("withdraw", &Listing::withdraw)
      .def("askers", [](Listing& self) {
        nb::list askers;
        for (const Message& each : self.receive()) {
          if (const bool parks = each.verb == Message::kPark; parks || each.verb == Message::kLeave)
            askers.append(nb::make_tuple(to_text(each.sender.str()), each.deadline, parks));
        }
        return askers;
      });
  module.def("survey_neighbours", [] { return without_gil([] { return survey_all(); }); });
  module.def("merge_groups", [](const std::vector<Entry>& entries, const std::string& card) {
    return merge_groups(entries, {card});
  });
  module.def("neighbours_problem", [] { return to_text(folder_problem()); });
  module.def("decide", [](const Entry& claim, std::size_t free, const std::vector<Entry>& entries, double now,
                          double longest) {
    constexpr const char* kVerdicts[] = {"take", "wait", "hopeless", "give way"};
    const Decision decision = decide(claim, free, entries, now, longest);
    return std::pair(kVerdicts[decision.verdict], decision.leaving);
  });
}

void bind_scopes(nb::module_& module) {
  struct Observer {
    std::optional<Inquiry> inquiry;
  };
  nb::class_<Observer>(module, "Inquiry")
      .def(nb::init<>())
      .def("__enter__",
           [](Observer& self) {
             const auto begin = [&] {
               return self.inquiry.emplace() || (driver_is_closed() && !(obstacles & kAway));
             };
             return obstacles & kMoving ? without_gil(begin) : begin();
           })
      .def("__exit__", [](Observer& self, nb::args) { self.inquiry.reset(); });

  struct Arrival {
    Return how;
    std::shared_ptr<void> claims = {};

    bool begin() {
      forget_refusal();  // It was for another turn.
      if (is_away() || !how.extra) {
        claims = std::make_shared<Returned>(return_to_card(how));
      } else {
        claims = claim_for_weights(how);
      }
      return claims != nullptr;
    }
  };
  nb::class_<Arrival>(module, "Arrival")
      .def(
          "__init__",
          [](Arrival* self, int index, std::size_t extra, bool follows) {
            new (self) Arrival{{"request", false, index, extra, follows}};
          },
          "index"_a, "extra"_a, "follows"_a)
      .def("__enter__", [](Arrival& self) { return without_gil([&] { return self.begin(); }); })
      .def("__exit__", [](Arrival& self, nb::args) { self.claims.reset(); });
}

}  // namespace

void bind_neighbours(nb::module_& module) {
  bind_entries(module);
  bind_scopes(module);
  module.def("want_gate", releasing_gil(gate::want));
  module.def("has_gate", gate::is_complete);
  module.def("card_of", [](int index) { return without_gil([&] { return Gpu::at(index).context.uuid; }); });
  module.def("free_on_card",
             [](const std::string& card) { return without_gil([&] { return free_on_card(card); }); });
  module.def("idle_setting", idle_setting);
  module.def("set_idle", [](double seconds) { set_idle(seconds), nudge_watcher(); });
  module.def("note_trimmed", note_trimmed);
  module.def("is_away", is_away);
  module.def("leave_card", [](const std::string& reason) {
    const Departed departed = without_gil([&] { return leave_card({reason.c_str()}); });
    return std::pair(departed.on_host, departed.obstacle);
  });
  module.def("return_to_card",
             [] { return without_gil([] { return return_to_card({"requested"}).bytes; }); });
  module.def("reason_to_stay", reason_to_stay, "but_for_weights"_a = false);
  module.def("hold_others", [] { return without_gil([] { return exclude_others(kHeld, kHoldPatience); }); });
  module.def("admit_holder", [](bool may_enter) { holder_may_enter = may_enter; });
  module.def("release_others", [] { return lift(kHeld), !hold_has_refused; });
  module.def("publish_size", [] { without_gil([] { Presence::own().publish(true); }); });
  module.def("join_service",
             [](std::uint64_t group, const std::string& name) { set_identity({group, name, true}); });
  module.def("make_room", [](int index, std::size_t size) {
    return without_gil([&] { return make_room(Gpu::at(index).context, size); });
  });
  module.def("recent_refusal", []() -> nb::object {
    const std::optional<Refusal> refusal = recent_refusal();
    return refusal ? nb::object(nb::make_tuple(refusal->gave_way, to_text(refusal->holders))) : nb::none();
  });
  gate::want(true);
}

}  // namespace oakum::python
