// oakum._native. Its functions are described in _native.pyi.
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cstring>

#include "api/pools.hpp"
#include "api/thread_device.hpp"
#include "driver/description.hpp"
#include "driver/nvml.hpp"
#include "pool/runs.hpp"
#include "python/bridge.hpp"
#include "python/sharing.hpp"

namespace oakum::python {
namespace {

using namespace nb::literals;

std::vector<int> active_gpus() {
  std::vector<int> active;
  for (int index = 0; driver_started() && index < start_driver(); ++index) {
    if (Gpu::if_active(index)) active.push_back(index);
  }
  return active;
}

std::optional<std::string> context_fault(int index) {
  Gpu* gpu = Gpu::if_active(index);
  return gpu ? gpu->context.fault() : std::nullopt;
}

void synchronize(int index) {
  const Inquiry present;  // Nothing leaves with work queued.
  if (Gpu* gpu = present ? Gpu::if_active(index) : nullptr) gpu->finish_work("wait for the device");
}

std::pair<std::size_t, std::size_t> device_memory(int index) {
  const Inquiry present;
  if (const Gpu* gpu = Gpu::if_known(index); gpu && !present && !driver_is_closed())
    return {free_on_card(gpu->context.uuid).value_or(0), gpu->context.total};
  Pool& pool = pool_of(index);
  return {pool.free_bytes(), pool.total_bytes()};
}

void check_pool(int index) {
  if (Pool* pool = existing_pool(index)) pool->check();
}

void reset_device(int index, bool force) {
  if (!without_gil([&] { return check_resettable(index); })) return;
  destroy_idle_user_handles(index);
  without_gil([&] { reset(index, force); });
}

std::size_t empty_caches(int index) {
  if (!(obstacles & kAway))
    destroy_idle_user_handles(index);  // First, since they may hold the pool's memory.
  return without_gil([&] { return empty_cache(index); });
}

void begin_capture(int index, std::uintptr_t stream, nb::callable begin) {
  Gpu& gpu = *without_gil([&] { return &Gpu::at(index); });
  without_gil([&] { gpu.expect_capture(); });
  const OnExit done([&] { gpu.captures.stop_expecting(); });
  call(begin);
  without_gil([&] { gpu.note_capture(reinterpret_cast<void*>(stream)); });
}

nb::bytes bind(int index) {
  std::optional<Binding> earlier = try_bind_thread(index);
  if (!earlier) earlier = without_gil([&] { return bind_thread(index); });
  return nb::bytes(&*earlier, sizeof(Binding));
}

void restore(nb::bytes token, bool keep_first) {
  Binding earlier;
  if (token.size() != sizeof earlier) refuse("This is not a token from bind_thread.");
  std::memcpy(&earlier, token.data(), sizeof earlier);
  restore_thread(earlier, keep_first);
}

void bind_text(nb::module_& module) {
  module.def("parse_device", [](const std::string& text) { return parse_device(text); }, "text"_a);
  module.def(
      "parse_size",
      [](const std::string& name, const std::string& text, std::optional<std::size_t> total) {
        return total ? parse_amount(name, text).of(*total) : parse_size(name, text);
      },
      "name"_a, "text"_a, "total"_a.none());
  module.def(
      "parse_seconds",
      [](const std::string& name, const std::string& text) { return parse_seconds(name, text); }, "name"_a,
      "text"_a);
  module.def("format_size", format_size, "size"_a);
}

void bind_devices(nb::module_& module) {
  module.def("describe_driver", [] { return to_text(without_gil(describe_driver).json); });
  module.def("driver_started", releasing_gil(driver_started));
  module.def("active_gpus", releasing_gil(active_gpus));
  module.def("context_fault", releasing_gil(context_fault), "index"_a);
  module.def("synchronize", releasing_gil(synchronize), "index"_a);
  module.def("reset", reset_device, "index"_a, "force"_a);
  module.def("bind_thread", bind);
  module.def("restore_thread", restore, "token"_a, "keep_first"_a = false);
  module.def(
      "set_default_device", [](std::optional<int> index) { set_default_device(index.value_or(kUnchosen)); },
      "index"_a.none());
  module.def("connect_devices", connect_devices, "choice"_a, "resolve"_a, "device_at"_a);
}

void bind_memory(nb::module_& module) {
  module.def("begin_capture", begin_capture, "index"_a, "stream"_a, "begin"_a);
  module.def(
      "configure",
      [](std::optional<int> index, const SettingChanges& changes) {
        without_gil([&] { configure(index.value_or(OAKUM_ALL_DEVICES), changes); });
      },
      "index"_a.none(), "settings"_a);
  module.def(
      "pool_memory",
      [](int index) {
        const auto [used, cached, peak] = figures_of(index);
        return std::tuple(used, cached, peak);
      },
      "index"_a);
  module.def(
      "pool_limit",
      [](int index, std::size_t total) {
        const std::optional<Amount> limit = without_gil([&] { return settings_of(index).limit; });
        if (index == OAKUM_CPU) return limit ? std::optional(limit->of(total)) : std::nullopt;
        return without_gil([&] { return limit_in_runs(limit, total); });
      },
      "index"_a, "total"_a);
  module.def("device_memory", releasing_gil(device_memory), "index"_a);
  module.def("empty_cache", empty_caches, "index"_a);
  module.def("check_pool", releasing_gil(check_pool), "index"_a);
}

}  // namespace
}  // namespace oakum::python

NB_MODULE(_native, module) {
  using namespace oakum::python;
  nb::set_leak_warnings(false);  // Daemon threads and frameworks' caches keep buffers to the very end.
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const oakum::Error& error) {
      set_python_error(error);
    }
  });
  module.attr("CPU") = static_cast<int>(OAKUM_CPU);
  bind_text(module);
  bind_devices(module);
  bind_memory(module);
  bind_buffer(module);
  bind_handles(module);
  bind_front(module);
  bind_neighbours(module);
  bind_sharing(module);

  Py_AtExit(oakum::close_driver);
  // Another library may have started the driver, and once forked it is too late to ask.
  nb::module_::import_("os").attr("register_at_fork")("before"_a =
                                                          nb::cpp_function([] { oakum::driver_started(); }));
}
