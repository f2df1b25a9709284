#include "gate/absence.hpp"

#include <algorithm>
#include <mutex>
#include <vector>

namespace oakum::gate {
namespace {

struct PutOff {
  void* function;
  Word first, second;
  cu::Context context;  // Null if the thread's was not known.
};

struct Primary {
  unsigned flags = 0;
  int is_active = 0;
  cu::Context context = nullptr;
};

struct Answers {
  std::mutex mutex;
  std::vector<Primary> primaries;  // One for each GPU.
  std::vector<PutOff> put_off;
  const char *names[cu::kUnknown + 1] = {}, *texts[cu::kUnknown + 1] = {};
};

Answers& answers = *new Answers;

template <typename Value>
bool give(Word place, Value value) {
  if (place) *reinterpret_cast<Value*>(place) = value;
  return place;
}

bool give_text(const char* const* texts, Word error, Word place) {
  const auto code = static_cast<unsigned>(error);
  return code <= cu::kUnknown && texts[code] && give(place, texts[code]);
}

void choose_context(Visitor& visitor, Word context) {
  if (!visitor.knows_context || visitor.context != reinterpret_cast<void*>(context)) visitor.device = -1;
  visitor.knows_context = true;
  visitor.context = reinterpret_cast<void*>(context);
}

bool give_device(const Visitor& visitor, Word place, Word named) {
  void* const context = named                   ? reinterpret_cast<void*>(named)
                        : visitor.knows_context ? visitor.context
                                                : nullptr;
  const auto primary = std::ranges::find(answers.primaries, context, &Primary::context);
  if (context && primary != answers.primaries.end())
    return give(place, static_cast<int>(primary - answers.primaries.begin()));
  return !named && visitor.device >= 0 && give(place, visitor.device);
}

}  // namespace

void prepare_answers() {
  const cu::Api& api = load_driver();
  const std::lock_guard lock(answers.mutex);
  answers.primaries.assign(start_driver(), {});
  for (int gpu = 0; Primary& each : answers.primaries) {
    api.DevicePrimaryCtxGetState(gpu, &each.flags, &each.is_active);
    if (each.is_active && api.DevicePrimaryCtxRetain(&each.context, gpu) == cu::kSuccess)
      api.DevicePrimaryCtxRelease(gpu);
    ++gpu;
  }
  if (answers.names[cu::kSuccess]) return;
  for (cu::Result code = 0; code <= cu::kUnknown; ++code) {
    if (api.GetErrorName(code, &answers.names[code]) == cu::kSuccess)
      api.GetErrorString(code, &answers.texts[code]);
  }
}

void catch_up() {
  const cu::Api& api = load_driver();
  for (std::vector<PutOff> calls;; calls.clear()) {
    std::unique_lock lock(answers.mutex);
    if (answers.put_off.empty()) return lift(kAway);
    calls.swap(answers.put_off);
    const auto active = std::ranges::find_if(answers.primaries, &Primary::context);
    const cu::Context first = active == answers.primaries.end() ? nullptr : active->context;
    lock.unlock();
    for (const PutOff& call : calls) {
      cu::Context context = call.context ? call.context : first;
      const bool is_pushed = context && api.CtxPushCurrent(context) == cu::kSuccess;
      reinterpret_cast<cu::Result (*)(Word, Word)>(call.function)(call.first, call.second);
      if (is_pushed) api.CtxPopCurrent(&context);
    }
  }
}

void learn(Visitor& visitor, Kind kind, Word first, Word second) {
  if (kind == Kind::kGetContext) choose_context(visitor, *reinterpret_cast<Word*>(first));
  if (kind == Kind::kSetContext) first ? choose_context(visitor, first) : visitor.forget_context();
  if (kind == Kind::kGetDevice || (kind == Kind::kGetDeviceOf && !second))
    visitor.device = *reinterpret_cast<int*>(first);
}

bool answer(Visitor& visitor, const Slot& slot, Word first, Word second, Word third) {
  const std::lock_guard lock(answers.mutex);
  if (!(obstacles & kAway)) return false;
  switch (slot.kind) {
    case Kind::kTeardown:
      answers.put_off.push_back(
          {slot.function, first, second,
           visitor.knows_context ? static_cast<cu::Context>(visitor.context) : nullptr});
      return true;
    case Kind::kIsFinished:  // Nothing leaves with work queued.
      return !(obstacles & kLost);
    case Kind::kIsCapturing:
      return give(second, cu::kCaptureStatusNone);
    case Kind::kGetContext:
      return visitor.knows_context && give(first, visitor.context);
    case Kind::kSetContext:
      // Null pops the thread's stack of contexts, and only the driver knows what lies below.
      if (!first) return false;
      choose_context(visitor, first);
      visitor.set_context = reinterpret_cast<int (*)(void*)>(slot.function);
      return true;
    case Kind::kGetDevice:
      return give_device(visitor, first, 0);
    case Kind::kGetDeviceOf:
      return give_device(visitor, first, second);
    case Kind::kContextState: {  // PyTorch asks in destructors, where an error would end the process.
      const auto gpu = static_cast<unsigned>(first);
      return gpu < answers.primaries.size() && give(second, answers.primaries[gpu].flags) &&
             give(third, answers.primaries[gpu].is_active);
    }
    case Kind::kErrorName:
      return give_text(answers.names, first, second);
    case Kind::kErrorText:
      return give_text(answers.texts, first, second);
    default:
      return false;
  }
}

}  // namespace oakum::gate
