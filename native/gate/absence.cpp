#include "gate/absence.hpp"

#include <mutex>

#include "driver/gpu.hpp"

namespace oakum::gate {
namespace {

struct PutOff {
  void* function;
  Word first, second;
  cu::Context context;  // Null if the thread's was not known.
};

struct Answers {
  std::mutex mutex;
  std::vector<int> gpus;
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
  visitor.has_device = context;
  visitor.knows_context = true;
  visitor.context = reinterpret_cast<void*>(context);
}

}  // namespace

void prepare_answers(const std::vector<int>& gpus) {
  const cu::Api& api = load_driver();
  const std::lock_guard lock(answers.mutex);
  answers.gpus = gpus;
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
    const Context& first = Gpu::at(answers.gpus.front()).context;
    lock.unlock();
    for (const PutOff& call : calls) {
      cu::Context context = call.context ? call.context : first.handle_if_ready();
      const bool is_pushed = context && api.CtxPushCurrent(context) == cu::kSuccess;
      reinterpret_cast<cu::Result (*)(Word, Word)>(call.function)(call.first, call.second);
      if (is_pushed) api.CtxPopCurrent(&context);
    }
  }
}

void learn(Visitor& visitor, Kind kind, Word first) {
  if (kind == Kind::kGetContext) choose_context(visitor, *reinterpret_cast<Word*>(first));
  if (kind == Kind::kSetContext) {
    choose_context(visitor, first);
    visitor.knows_context = first;
  }
  if (kind == Kind::kGetDevice) visitor.has_device = true;
}

bool answer(Visitor& visitor, const Slot& slot, Word first, Word second) {
  const std::lock_guard lock(answers.mutex);
  if (!(obstacles & kAway)) return false;
  switch (slot.kind) {
    case Kind::kTeardown:
      answers.put_off.push_back(
          {slot.function, first, second,
           visitor.knows_context ? static_cast<cu::Context>(visitor.context) : nullptr});
      return true;
    case Kind::kIsFinished:  // Nothing leaves with work queued.
      return true;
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
      return visitor.has_device && answers.gpus.size() == 1 && give(first, answers.gpus.front());
    case Kind::kErrorName:
      return give_text(answers.names, first, second);
    case Kind::kErrorText:
      return give_text(answers.texts, first, second);
    default:
      return false;
  }
}

}  // namespace oakum::gate
