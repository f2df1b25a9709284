#include "driver/context.hpp"

#include "core/error.hpp"
#include "core/text.hpp"
#include "driver/description.hpp"
#include "neighbours/shortage.hpp"

namespace oakum {
namespace {

// Each thread's own, so that two which probe a failing GPU at once both learn why.
thread_local cu::Result last_failure = cu::kSuccess;

}  // namespace

Context::Scope::Scope(Context& context) : visit_(context.index), context_(context) {
  context.throw_if_lost();
  ++context.scopes_;
  try {
    const cu::Context wanted = context.handle();
    cu::Context current = nullptr;
    context.check(context.api.CtxGetCurrent(&current), "cuCtxGetCurrent");
    if (current != wanted) {
      context.check(context.api.CtxPushCurrent(wanted), "cuCtxPushCurrent");
      pushed_ = true;
    }
    // In the other modes, asking for memory would spoil any graph capture that is in progress.
    context.check(context.api.ThreadExchangeStreamCaptureMode(&capture_mode_),
                  "cuThreadExchangeStreamCaptureMode");
  } catch (...) {
    cu::Context popped = nullptr;
    if (pushed_) context.api.CtxPopCurrent(&popped);
    --context.scopes_;
    throw;
  }
}

Context::Scope::~Scope() {
  if (!forked_from_driver()) {
    cu::Context popped = nullptr;
    context_.api.ThreadExchangeStreamCaptureMode(&capture_mode_);
    if (pushed_) context_.api.CtxPopCurrent(&popped);
  }
  --context_.scopes_;
}

Context::Context(int index_) : api(load_driver()), index(index_) {
  const DriverVisit visit(index);
  check(api.DeviceGet(&device, index), "cuDeviceGet");
  check(api.DeviceTotalMem(&total, device), "cuDeviceTotalMem");
  cu::Uuid bytes{};
  check(api.DeviceGetUuid(&bytes, device), "cuDeviceGetUuid");
  uuid = uuid_text(bytes);
}

cu::Context Context::handle_if_ready() const {
  const cu::Context known = handle_;
  cu::Api::Id id = 0;
  // Another library's cudaDeviceReset keeps the pointer and changes the id.
  return known && (fatal_ || (api.CtxGetId(known, &id) == cu::kSuccess && id == id_)) ? known : nullptr;
}

cu::Context Context::handle() {
  if (const cu::Context known = handle_if_ready()) return known;
  const auto announced = neighbours::announce_context(*this);
  const std::lock_guard lock(mutex_);
  retain();
  return handle_;
}

void Context::retain() {
  cu::Context made = nullptr;
  check(take_memory(*this, 0, [&] { return api.DevicePrimaryCtxRetain(&made, device); }),
        "cuDevicePrimaryCtxRetain");
  if (retained_) api.DevicePrimaryCtxRelease(device);  // References outlive a reset, and we keep one.
  retained_ = true;
  cu::Api::Id id = 0;
  check(api.CtxGetId(made, &id), "cuCtxGetId");
  if (id != id_ || generation_ == 0) ++generation_;
  id_ = id;
  handle_ = made;
}

int Context::attribute(int which) {
  int value = 0;
  check(api.DeviceGetAttribute(&value, which, device), "cuDeviceGetAttribute");
  return value;
}

bool Context::active() const {
  const Inquiry present;
  if (!present && !driver_is_closed()) return was_active_;
  const DriverVisit visit(index);
  unsigned flags = 0;
  int is_active = 0;
  const cu::Result result = api.DevicePrimaryCtxGetState(device, &flags, &is_active);
  return was_active_ = is_active || is_fatal(result) || (result == cu::kUnknown && handle_);
}

void Context::throw_if_lost() {
  if (const cu::Result fatal = fatal_) {
    fail(OAKUM_CONTEXT_LOST, index, "The CUDA context of ", device_name(index), " has faulted with ",
         describe_result(fatal),
         ". Nothing can repair it in this process. Start a new one, or run the work in an "
         "oakum.Service, which does so by itself.");
  }
}

void Context::lose(cu::Result result) {
  fatal_ = result;
  alerts |= kLost;
}

void Context::raise(cu::Result result, const char* call) {
  last_failure = result;
  if (is_fatal(result)) {
    lose(result);
    throw_if_lost();
  }
  if (result == cu::kStreamCaptureUnsupported) {
    fail(OAKUM_IN_USE, index, call, " ran into a CUDA graph capture on ", device_name(index),
         " that Oakum had not heard of, and has spoiled it. Call oakum.install() before importing GPU "
         "libraries, so that Oakum hears of every capture.");
  }
  const oakum_status status = result == cu::kOutOfMemory          ? OAKUM_OUT_OF_MEMORY
                              : result == cu::kContextIsDestroyed ? OAKUM_CONTEXT_LOST
                                                                  : OAKUM_DRIVER_ERROR;
  fail(status, index, call, " failed on ", device_name(index), " with ", describe_result(result), ".",
       result == cu::kDeviceUnavailable
           ? " In an exclusive compute mode only one process may use a GPU, so a Service can have one worker "
             "there and no standby. See nvidia-smi -q -d COMPUTE."
           : "");
}

std::optional<std::string> Context::fault() {
  if (const Inquiry present; present && !fatal_ && active()) {
    last_failure = cu::kSuccess;
    try {
      const Scope scope(*this);
      std::size_t free = 0, whole = 0;
      check(api.MemGetInfo(&free, &whole), "cuMemGetInfo");
    } catch (const Error&) {
      // Elsewhere that code can mean anything. Here it is a GPU that has gone, as after a suspend.
      if (!fatal_ && last_failure == cu::kUnknown) lose(cu::kUnknown);
      if (!fatal_) throw;
    }
  }
  return fatal_ ? std::optional(describe_result(fatal_)) : std::nullopt;
}

void Context::destroy(bool force) {
  const DriverVisit visit(index);
  const std::lock_guard lock(mutex_);
  // A new Scope counts itself and then finds no handle, so either it waits for the lock or we see it.
  const cu::Context known = handle_.exchange(nullptr);
  if (scopes_ > 0) {
    handle_ = known;
    fail(OAKUM_IN_USE, index, "Cannot reset ", device_name(index), ": another thread is using it.");
  }
  if (retained_) check(api.DevicePrimaryCtxRelease(device), "cuDevicePrimaryCtxRelease");
  retained_ = false;
  if (!active()) return;
  if (!force) {
    retain();
    fail(OAKUM_IN_USE, index, "Cannot reset ", device_name(index),
         ": another library holds its context, as cuBLAS does after any use. Pass force=True if nothing of "
         "that library's is still needed.");
  }
  check(api.DevicePrimaryCtxReset(device), "cuDevicePrimaryCtxReset");
}

}  // namespace oakum
