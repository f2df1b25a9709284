// Python's side of the front, the ledger, spill and sleep.
#include "driver/front.hpp"

#include <fcntl.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>

#include "api/pools.hpp"
#include "api/sleep.hpp"
#include "core/notices.hpp"
#include "pool/runs.hpp"
#include "python/bridge.hpp"

namespace oakum::python {
namespace {

const char* take_charge(bool adopt) {
  const Loading loading = without_gil(load_front);
  if (loading != Loading::kDone) return loading == Loading::kNoDriver ? "no_driver" : "too_late";
  raise_front_mode(adopt ? FrontMode::kAdopt : FrontMode::kCount);
  return "done";
}

const char* mode_name() {
  constexpr const char* kNames[] = {"absent", "inert", "count", "adopt"};
  return kNames[static_cast<int>(front_mode())];
}

nb::object front_folder() {
  const std::optional<std::string> folder = without_gil(make_front_folder);
  return folder ? run_python([&] { return PyUnicode_DecodeFSDefault(folder->c_str()); }) : nb::none();
}

nb::list as_rows(const std::vector<Holding>& holdings) {
  nb::list rows;
  for (const Holding& row : holdings)
    rows.append(nb::make_tuple(row.gpu, to_text(row.holder), row.pooled, row.bytes, row.peak));
  return rows;
}

GpuMemory* memory_if_used(int index) {
  return index != OAKUM_CPU && !pools_of(index).empty() ? &memory_of(index) : nullptr;
}

nb::list holders(int index) {
  GpuMemory* memory = memory_if_used(index);
  return memory ? as_rows(without_gil([&] { return memory->meter.holdings(); })) : nb::list();
}

std::pair<std::size_t, std::size_t> go_to_sleep(int index) {
  if (!is_asleep(index) && !(obstacles & kAway)) destroy_idle_user_handles(index);
  const Slept slept = without_gil([&] { return sleep(index); });
  return {slept.parked, slept.left};
}

void show_limit(int index, std::size_t total, std::size_t for_free) {
  Meter& meter = memory_of(index).meter;
  meter.shown_limit = total;
  meter.limit_for_free = for_free;
}

void listen(int descriptor) {
  if (descriptor >= 0) fcntl(descriptor, F_SETFL, fcntl(descriptor, F_GETFL) | O_NONBLOCK);
  send_notices_to(descriptor);
}

}  // namespace

void bind_front(nb::module_& module) {
  using namespace nb::literals;
  module.def("load_front", [] { without_gil(load_front_if_possible); });
  module.def("take_charge", take_charge, "adopt"_a);
  module.def("front_mode", mode_name);
  module.def("make_front_folder", front_folder);
  module.def("holders", holders, "index"_a);
  module.def(
      "room", [](int index) { return without_gil([&] { return memory_of(index).meter.room(); }); },
      "index"_a);
  module.def(
      "read_ledger",
      [](const std::string& path) {
        return as_rows(without_gil([&] {
          enclosing_runs();  // Their files must be the ones that stay open.
          return Ledger::read(path);
        }));
      },
      "path"_a);
  module.def("keep_ledger_in", releasing_gil(Ledger::keep_own_in), "path"_a);
  module.def("count_in_runs", releasing_gil(count_in_runs), "gpu"_a, "holder"_a, "size"_a);
  module.def("show_limit", releasing_gil(show_limit), "index"_a, "total"_a, "for_free"_a);
  module.def(
      "spilled_memory", [](int index) { return memory_if_used(index) ? memory_of(index).spilled() : 0; },
      "index"_a);
  module.def("sleep", go_to_sleep, "index"_a);
  module.def("wake", [](int index) { return without_gil([&] { return wake(index); }); }, "index"_a);
  module.def("is_asleep", is_asleep, "index"_a);
  module.def("send_notices_to", listen, "descriptor"_a);
}

}  // namespace oakum::python
