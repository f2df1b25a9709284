// Modules and launches. The simulator runs no PTX: it knows the kernels of oakum.testing by name.
#include <chrono>
#include <cstring>
#include <thread>

#include "contexts.hpp"
#include "memory.hpp"
#include "streams.hpp"

namespace oakum::sim {
namespace {

template <class Value>
Value parameter(void** parameters, int index) {
  Value value;
  std::memcpy(&value, parameters[index], sizeof value);
  return value;
}

// oakum_store(u64 address, u32 value)
Task prepare_store(Card& card, void** parameters) {
  auto value = parameter<std::uint32_t>(parameters, 1);
  Range range{parameter<Address>(parameters, 0), sizeof value};
  Task task{[&card, range, value] {
    if (range.start % sizeof value != 0) {
      card.fault = kMisalignedAddress;
    } else if (!can_access(card, range, kAccessReadWrite)) {
      card.fault = kIllegalAddress;
    } else {
      std::memcpy(pointer_to(range.start), &value, sizeof value);
    }
  }};
  if (can_access(card, range, kAccessRead)) task.touches.push_back(range);
  return task;
}

// oakum_spin(u64 nanoseconds)
Task prepare_spin(Card&, void** parameters) {
  std::chrono::nanoseconds duration(parameter<std::int64_t>(parameters, 0));
  return {.run = [duration] { std::this_thread::sleep_for(duration); }, .slow = true};
}

ModuleState& module_of(Module handle) {
  current_card();
  ModuleState& module = find_live(machine().modules, handle, "module");
  check_current(*module.card, "the module");
  return module;
}

}  // namespace

DRIVER_FUNCTION(2000, cuModuleLoadData, Module* handle, const char* image) {
  return call(__func__, [&] {
    require(handle != nullptr && image != nullptr);
    Card& card = current_card();
    require(std::strstr(image, ".version") != nullptr, kInvalidPtx);
    *handle = machine().new_handle<Module>();
    machine().modules.emplace(*handle, ModuleState{&card, image});
  });
}

DRIVER_FUNCTION(2000, cuModuleUnload, Module handle) {
  return call(__func__, [&] {
    module_of(handle);
    machine().modules.erase(handle);
    std::erase_if(machine().functions, [&](const auto& item) { return item.second.module == handle; });
  });
}

DRIVER_FUNCTION(2000, cuModuleGetFunction, Function* handle, Module module, const char* name) {
  return call(__func__, [&] {
    require(handle != nullptr && name != nullptr);
    std::string kernel = name;
    require(module_of(module).text.find(".entry " + kernel + "(") != std::string::npos, kNotFound);
    require(kernel == "oakum_store" || kernel == "oakum_spin", kNotSupported);
    *handle = machine().new_handle<Function>();
    machine().functions[*handle] = {module, kernel == "oakum_store" ? prepare_store : prepare_spin};
  });
}

DRIVER_FUNCTION(4000, cuLaunchKernel, Function handle, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                unsigned block_x, unsigned block_y, unsigned block_z, unsigned, Stream stream_handle,
                void** parameters, void**) {
  return call(__func__, [&] {
    StreamState& stream = stream_for_work(stream_handle);
    FunctionState& function = find_live(machine().functions, handle, "function");
    module_of(function.module);
    require(grid_x && grid_y && grid_z && block_x && block_y && block_z && parameters != nullptr);
    enqueue(stream, function.prepare(*stream.card, parameters));
  });
}

}  // namespace oakum::sim
