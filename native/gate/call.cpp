// The gate: every call that another library makes to the driver comes through here.
#include <bit>
#include <system_error>

#include "api/leaving.hpp"
#include "api/presence.hpp"
#include "api/sleep.hpp"
#include "core/error.hpp"
#include "core/notices.hpp"
#include "core/on_exit.hpp"
#include "core/process.hpp"
#include "gate/absence.hpp"
#include "neighbours/shortage.hpp"

namespace oakum::gate {
namespace {

constexpr Word kNvmlGpuIsLost = 15;

bool is_work(Kind kind) { return kind <= Kind::kTable; }

Word refusal(const Error& error, Kind kind) {
  if (error.status == OAKUM_OUT_OF_MEMORY) post_notice("no_room", error.device, 0, error.what());
  if (kind == Kind::kMonitor) return kNvmlGpuIsLost;
  if (forked_from_driver()) return cu::kNotInitialized;
  if (is_exiting()) return cu::kDeinitialized;
  return error.status == OAKUM_OUT_OF_MEMORY ? cu::kOutOfMemory : cu::kDeviceUnavailable;
}

template <typename Call>
Word pass(Visitor& visitor, const Slot& slot, Word first, Word second, Word third, Call call) {
  const Kind kind = slot.kind;
  const bool is_nested = visitor.depth.load(std::memory_order_relaxed) > 0;
  if (!visitor.enter_if_present()) [[unlikely]] {
    if (!forked_from_driver() && answer(visitor, slot, first, second, third)) return cu::kSuccess;
    visitor.enter();
  }
  const OnExit leave([&] { visitor.leave(); });
  if (!is_nested && is_work(kind)) {
    visitor.note_work();
    if (obstacles.load(std::memory_order_relaxed) & kParked) [[unlikely]] {
      if (kind == Kind::kCopy) {
        wake_for_work({first, second, third});
      } else {
        wake_for_work({}, kind == Kind::kAnyCopy);
      }
    }
  }
  if (kind == Kind::kSwitch || (is_nested && kind == Kind::kSetContext)) visitor.forget_context();
  const Word result = call();
  if (const auto code = static_cast<cu::Result>(result); code != cu::kSuccess || kind <= Kind::kSwitch) {
    if (cu::Device gpu = 0; code == cu::kOutOfMemory && kind == Kind::kLoading &&
                            load_driver().CtxGetDevice(&gpu) == cu::kSuccess)
      note_shortage(Gpu::at(gpu).context, 0);
    return result;
  }
  if (kind == Kind::kSharing)
    stay_for_good("it shares GPU memory with another process or a graphics library");
  if (kind == Kind::kTable) cover_table(*reinterpret_cast<void**>(first), reinterpret_cast<void*>(second));
  if (!is_nested) learn(visitor, kind, first, second);
  return result;
}

}  // namespace

// No function of the driver takes more. Reading past a shorter list only copies some of the caller's stack.
#define WORDS(T) \
  T a, T b, T c, T d, T e, T f, T g, T h, T i, T j, T k, T l, T m, T n, T o, T p, T q, T r, T s, T t
#define REALS(T) T f0, T f1, T f2, T f3, T f4, T f5, T f6

extern "C" [[gnu::visibility("hidden"), gnu::used,
             gnu::no_sanitize("undefined")]] Word oakum_gate_call(WORDS(Word), REALS(double), double number) {
  const Slot& slot = slots[std::bit_cast<Word>(number)];
  const auto call = [&] {
    return reinterpret_cast<Word (*)(WORDS(Word), REALS(double))>(slot.function)(WORDS(), REALS());
  };
  // The driver's own threads go on working while it moves the state.
  if (driver_code.holds(__builtin_return_address(0))) return call();
  Visitor& visitor = Visitor::current();
  try {
    return with_room_made([&] { return pass(visitor, slot, a, b, c, call); });
  } catch (const Error& error) {
    return refusal(error, slot.kind);
  } catch (const std::bad_alloc&) {
    return cu::kOutOfMemory;
  } catch (const std::system_error&) {
    return cu::kUnknown;
  }
}

}  // namespace oakum::gate
