// What neighbours tell each other. Times are in seconds, on the machine's monotonic clock.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>

namespace oakum::neighbours {

template <std::size_t kSize>
struct Text {
  Text() = default;
  Text(std::string_view text) { text.copy(letters, kSize); }
  std::string str() const { return {letters, std::ranges::find(letters, '\0')}; }
  bool operator==(const Text&) const = default;

  char letters[kSize] = {};
};

enum class Role : std::uint32_t {
  kProgram,
  kService,  // A supervisor. It decides for its workers, and holds their shared weights.
  kWorker,
  // Claims on the card's memory.
  kAllocation,
  kReturn,
  kWake,       // A return of only a parked service's weights.
  kMeasuring,  // A process learns its size from what its leaving frees, so nobody may take any meanwhile.
  kStarting,   // A context is being made. Its size is a guess, so only other claims heed it.
};

enum class State : std::uint32_t {
  kPresent,
  kParked,  // A service whose shared weights have left, and whose workers' contexts have stayed.
  kLeaving,
  kAway,
  kArriving,
  // Of claims.
  kWaiting,
  kTaking,
};

// One process on one card, or one claim. It has no padding, and is stored as it is.
struct Entry {
  std::uint64_t id = 0;
  std::uint64_t group = 0;  // A program's own id, or that of the service.
  Role role = Role::kProgram;
  State state = State::kPresent;
  std::int32_t pid = 0;
  std::uint32_t has_idle = 0;
  std::uint64_t on_card = 0;  // Of a claim, what it asks for.
  std::uint64_t weights = 0;  // The part of that which parking would free.
  std::uint64_t on_host = 0;
  double updated = 0;
  double since = 0;  // When it came onto the card. Claims are served in this order.
  double quiet_since = 0;
  double swap_seconds = 0;  // What leaving and returning last took, or 0.
  Text<48> card;
  Text<64> name;
  Text<128> obstacle;  // Why it cannot leave, although it has `idle`.

  bool is_claim() const { return role >= Role::kAllocation; }
  // Whether it is on the card, and is not on the move.
  bool is_resident() const { return state == State::kPresent || state == State::kParked; }
};

struct Message {
  enum Verb : std::uint32_t { kReport, kTrim, kPark, kLeave };

  Verb verb = kReport;
  Text<64> sender;
  double deadline = 0;  // When the sender stops waiting.
};

}  // namespace oakum::neighbours
