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
  if (!visitor.enter_if_present(kind < Kind::kTeardown)) [[unlikely]] {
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
  if (const auto code = static_cast<cu::Result>(result); code != cu::kSuccess || kind <= Kind::kAllocation) {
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

// No function of the driver takes more. Reading past a shorter list only copies some of the caller's stack.
#define ARGUMENTS(W, R)                                                                                    \
  W a, W b, W c, W d, W e, W f, W g, W h, W i, W j, W k, W l, W m, W n, W o, W p, W q, W r, W s, W t, R x, \
      R y, R z

using Function = Word (*)(ARGUMENTS(Word, double));

[[gnu::noinline, gnu::no_sanitize("undefined")]] Word pass_slowly(ARGUMENTS(Word, double), const Slot& slot) {
  const auto call = [&] { return reinterpret_cast<Function>(slot.function)(ARGUMENTS(, )); };
  try {
    return with_room_made([&] { return pass(Visitor::current(), slot, a, b, c, call); });
  } catch (const Error& error) {
    return refusal(error, slot.kind);
  } catch (const std::bad_alloc&) {
    return cu::kOutOfMemory;
  } catch (const std::system_error&) {
    return cu::kUnknown;
  }
}

}  // namespace

// A model makes thousands of calls for one request, so the usual ones get only what they need.
extern "C" [[gnu::visibility("hidden"), gnu::used, gnu::no_sanitize("undefined")]] Word oakum_gate_call(
    ARGUMENTS(Word, double), double, double, double, double, double number) {
  const Slot& slot = slots[std::bit_cast<Word>(number)];
  const auto function = reinterpret_cast<Function>(slot.function);
  // The driver's own threads go on working while it moves the state.
  if (driver_code.holds(__builtin_return_address(0))) [[unlikely]]
    return function(ARGUMENTS(, ));

  const Kind kind = slot.kind;
  Visitor* const visitor = Visitor::own;
  const bool is_usual = kind <= Kind::kAnyCopy || kind >= Kind::kIsFinished;
  if (is_usual && visitor && !visitor->set_context && visitor->depth.load(std::memory_order_relaxed) == 0) {
    visitor->depth.store(1);
    const OnExit leave([visitor] { visitor->depth.store(0, std::memory_order_release); });
    if (obstacles.load() == 0) [[likely]] {
      if (is_work(kind)) visitor->note_work();
      const Word result = function(ARGUMENTS(, ));
      const auto code = static_cast<cu::Result>(result);
      if (kind >= Kind::kGetContext && code == cu::kSuccess) learn(*visitor, kind, a, b);
      if (kind != Kind::kLoading || code != cu::kOutOfMemory) return result;
    }
  }
  return pass_slowly(ARGUMENTS(, ), slot);
}

}  // namespace oakum::gate
