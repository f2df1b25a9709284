// Holds everything on one GPU to its limits: the pools and, once Oakum has taken charge, other libraries.
//
// The process has a limit of its own, and each `oakum run` around it has one more. All of them hold.
#pragma once

#include <array>
#include <deque>

#include "core/arithmetic.hpp"
#include "driver/context.hpp"
#include "driver/front.hpp"
#include "pool/ledger.hpp"

namespace oakum {

class Meter {
 public:
  Meter(const std::string& uuid, std::size_t card_total);

  static bool binds_others() { return front_mode() >= FrontMode::kCount; }

  Ledger::Row row(const std::string& holder, bool pooled = false);

  [[nodiscard]] bool charge_pool(std::size_t bytes) { return add(pools_, bytes, 0, true); }
  void refund_pool(std::size_t bytes) { refund(pools_, bytes); }

  // For another library. `kept` more bytes must stay below the limits.
  [[nodiscard]] bool charge(Ledger::Row holder, std::size_t bytes, std::size_t kept) {
    return add(holder, bytes, kept, binds_others());
  }
  // For memory that the pool has already paid for.
  void note(Ledger::Row holder, std::size_t bytes) { (void)add(holder, bytes, 0, false); }
  void refund(Ledger::Row holder, std::size_t bytes);

  std::size_t room() { return room_under(limit); }
  // What would be left if the process's own limit were `own`.
  std::size_t room_under(std::size_t own);
  std::size_t held_by(Ledger::Row holder) { return ledger_.sum(holder); }
  std::size_t total() { return held_by(total_); }
  std::vector<Holding> holdings() { return ledger_.holdings(uuid_); }

  // The process's own, or the least of the runs' if that is lower.
  std::atomic<std::size_t> limit{kUnlimited};
  // If set, libraries are told of this limit instead. A service's workers all see the whole service's.
  std::atomic<std::size_t> shown_limit{0};
  // If set, they are told of as much free memory as this limit would leave.
  std::atomic<std::size_t> limit_for_free{0};
  // The least total that a library has been told the card has.
  std::atomic<std::size_t> least_total_shown{kUnlimited};

 private:
  struct InRun {
    Ledger& ledger;
    std::size_t limit;
    std::array<std::atomic<Ledger::Row>, Ledger::kRows> rows{};  // By the row in the process's own ledger.
  };

  Ledger::Row bound() const { return binds_others() ? total_ : pools_; }
  bool add(Ledger::Row holder, std::size_t bytes, std::size_t kept, bool is_bounded);

  Ledger& ledger_ = Ledger::own();
  const std::string uuid_;
  std::deque<InRun> runs_;
  Ledger::Row total_, pools_;
};

}  // namespace oakum
