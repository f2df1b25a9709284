#include "api/thread_device.hpp"

#include <cstdlib>
#include <utility>

#include "api/watcher.hpp"
#include "core/error.hpp"
#include "core/text.hpp"
#include "driver/description.hpp"
#include "driver/gpu.hpp"
#include "neighbours/shortage.hpp"

namespace oakum {
namespace {

thread_local int chosen = kUnchosen;
std::atomic<int> process_default{kUnchosen};

Binding make_current(Context& context, cu::Context wanted) {
  cu::Context earlier = nullptr;
  context.check(context.api.CtxGetCurrent(&earlier), "cuCtxGetCurrent");
  Visitor::current().forget_context();
  if (earlier != wanted) context.check(context.api.CtxSetCurrent(wanted), "cuCtxSetCurrent");
  return {std::exchange(chosen, context.index), true, earlier};
}

int first_default() {
  const char* named = std::getenv("OAKUM_DEVICE");
  if (!named || tidied(named).empty()) return describe_driver().gpu_count > 0 ? 0 : OAKUM_CPU;
  try {
    return parse_device(named);
  } catch (const Error& error) {
    refuse("OAKUM_DEVICE: ", error.what());
  }
}

}  // namespace

std::optional<Binding> try_bind_thread(int device) {
  if (device == OAKUM_CPU) return Binding{std::exchange(chosen, device), false, nullptr};
  Gpu* gpu = Gpu::if_known(device);
  if (!gpu || (obstacles & ~kParked)) return {};
  const DriverVisit visit(device);
  const cu::Context context = gpu->context.handle_if_ready();
  return context ? std::optional(make_current(gpu->context, context)) : std::nullopt;
}

Binding bind_thread(int device) {
  if (const auto binding = try_bind_thread(device)) return *binding;
  Context& context = Gpu::at(device).context;
  return with_room_made([&] {
    const DriverVisit visit(device);
    const Binding earlier = make_current(context, context.handle());
    join_neighbours(device);
    return earlier;
  });
}

void restore_thread(const Binding& earlier, bool keep_first) {
  chosen = earlier.device;
  if (!earlier.changed_context) return;
  try {
    const DriverVisit visit(earlier.device);
    cu::Context current = nullptr;
    load_driver().CtxGetCurrent(&current);
    Gpu* first = keep_first && !earlier.context ? Gpu::if_known(0) : nullptr;
    const cu::Context wanted = first ? first->context.handle_if_ready() : earlier.context;
    Visitor::current().forget_context();
    if (current != wanted) load_driver().CtxSetCurrent(wanted);
  } catch (const Error&) {  // The process has forked or begun to exit since, and has no context to restore.
  }
}

int default_device() { return process_default.load(std::memory_order_relaxed); }
void set_default_device(int device) { process_default = device; }

int thread_device() { return chosen != kUnchosen ? chosen : settled_default_device(); }

int settled_default_device() {
  if (int unset = default_device(); unset == kUnchosen)
    process_default.compare_exchange_strong(unset, first_default());
  return process_default;
}

}  // namespace oakum
