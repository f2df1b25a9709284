// Asking the neighbours, as one more step wherever the card is found full.
//
// The place that meets the shortage only notes it. The outermost caller does the waiting, since it holds no
// lock and is in no visit, so its own process can leave meanwhile if that is what another needs.
#pragma once

#include <memory>

#include "core/arithmetic.hpp"
#include "core/error.hpp"
#include "neighbours/claim.hpp"

namespace oakum {

// A context takes about half of this. With more to spare, a full card is not why a call has failed.
inline constexpr std::size_t kMostUnseen = kGiB;

// 0 bytes is an amount that only the driver knows, such as a context's.
// If it `is_claimed`, the driver has not been asked.
void note_shortage(const Context& context, std::size_t bytes, bool is_claimed = false);
void forget_shortage();
// The shortage that has been noted is to be waited out, even if no neighbour can help.
void insist();

inline bool is_kept_for_another(const Context& context, std::size_t bytes) {
  return neighbours::is_claimed(context, bytes ? bytes : std::min(kMostUnseen, context.total / 4)) &&
         (bytes || !context.active());
}

// Makes a driver call that takes memory, unless a neighbour is taking that room.
template <typename Call>
cu::Result take_memory(const Context& context, std::size_t bytes, Call call) {
  const bool is_claimed = is_kept_for_another(context, bytes);
  const cu::Result result = is_claimed ? cu::kOutOfMemory : call();
  if (result == cu::kOutOfMemory) note_shortage(context, bytes, is_claimed);
  return result;
}

// One thread's tries at one request.
class Retries {
 public:
  Retries() : own_(state()), is_outermost_(!own_.is_retrying) { own_.is_retrying = true; }
  ~Retries() {
    if (is_outermost_) own_ = {};
  }
  Retries(const Retries&) = delete;

  // Whether the try has noted a shortage, and room has been made for another.
  bool make_room() { return own_.context && is_outermost_ && is_worth_retrying(); }
  // Whether this thread has already asked for its present request.
  static bool are_under_way() { return state().has_asked; }
  // Adds who holds the card.
  [[noreturn]] void rethrow(const Error& error) const;
  // For a caller that can only return a code.
  void tell_of_refusal() const;

 private:
  friend void note_shortage(const Context&, std::size_t, bool);
  friend void forget_shortage();
  friend void insist();

  struct State {
    bool is_retrying = false;
    const Context* context = nullptr;
    std::size_t bytes = 0;
    bool insists = false, has_asked = false, is_claimed = false;
  };

  struct Asking {
    std::optional<neighbours::Claim> claim;
    int gpu = 0;
    double deadline = 0;
    std::string refusal;
  };

  static State& state();
  bool is_worth_retrying();
  bool ask();

  State& own_;
  const bool is_outermost_;
  std::unique_ptr<Asking> asking_;
};

// `attempt` says that memory ran out by throwing so, or by returning the driver's code for it.
template <typename Attempt>
auto with_room_made(Attempt attempt) {
  for (Retries retries;;) {
    try {
      if constexpr (std::is_integral_v<decltype(attempt())>) {
        const auto result = attempt();
        if (static_cast<cu::Result>(result) != cu::kOutOfMemory) return result;
        if (!retries.make_room()) return retries.tell_of_refusal(), result;
      } else {
        return attempt();
      }
    } catch (const Error& error) {
      if (error.status != OAKUM_OUT_OF_MEMORY || !retries.make_room()) retries.rethrow(error);
    }
  }
}

// For a shortage that a library met where Oakum could not see it. Returns whether there is more room now.
bool make_room(const Context& context, std::size_t bytes);

// What the neighbours said when this process last asked in vain, if that was just now.
struct Refusal {
  bool gave_way = false;
  std::string holders;
};
std::optional<Refusal> recent_refusal();
void forget_refusal();

}  // namespace oakum
