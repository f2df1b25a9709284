// Holds everything on one GPU to its limit: the pools and, once Oakum has taken charge, other libraries.
#pragma once

#include "core/arithmetic.hpp"
#include "driver/context.hpp"
#include "driver/front.hpp"
#include "pool/ledger.hpp"

namespace oakum {

class Meter {
 public:
  explicit Meter(const std::string& uuid) : uuid_(uuid), total_(row("")), pools_(row("oakum")) {}

  static bool binds_others() { return front_mode() >= FrontMode::kCount; }

  Ledger::Row row(const std::string& holder, bool pooled = false) {
    return ledger_.row(uuid_, holder, pooled);
  }

  [[nodiscard]] bool charge_pool(std::size_t bytes) { return ledger_.add(pools_, bytes, bound(), limit); }
  void refund_pool(std::size_t bytes) { ledger_.subtract(pools_, bytes); }

  // For another library. `kept` more bytes must stay below the limit.
  [[nodiscard]] bool charge(Ledger::Row holder, std::size_t bytes, std::size_t kept) {
    return ledger_.add(holder, bytes, total_, binds_others() ? excess(limit, kept) : kUnlimited);
  }
  // For memory that the pool has already paid for.
  void note(Ledger::Row holder, std::size_t bytes) { (void)ledger_.add(holder, bytes, total_, kUnlimited); }
  void refund(Ledger::Row holder, std::size_t bytes) { ledger_.subtract(holder, bytes); }

  std::size_t room() { return limit == kUnlimited ? kUnlimited : excess(limit, ledger_.sum(bound())); }
  std::vector<Holding> holdings() { return ledger_.holdings(uuid_); }

  std::atomic<std::size_t> limit{kUnlimited};

 private:
  Ledger::Row bound() const { return binds_others() ? total_ : pools_; }

  Ledger& ledger_ = Ledger::own();
  const std::string uuid_;
  const Ledger::Row total_, pools_;
};

}  // namespace oakum
