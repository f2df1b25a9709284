#include "pool/meter.hpp"

#include <algorithm>

#include "pool/runs.hpp"

namespace oakum {

Meter::Meter(const std::string& uuid, std::size_t card_total) : uuid_(uuid) {
  for (const Run& run : enclosing_runs()) {
    run.ledger.join();
    runs_.emplace_back(run.ledger, run.limit ? run.limit->of(card_total) : kUnlimited);
  }
  total_ = row("");
  pools_ = row("oakum");
}

Ledger::Row Meter::row(const std::string& holder, bool pooled) {
  const Ledger::Row own = ledger_.row(uuid_, holder, pooled);
  // Holders past the last row share one here, so they must share one in each run.
  const std::string name = runs_.empty() ? "" : ledger_.holder_of(own);
  for (InRun& run : runs_) run.rows[own] = run.ledger.row(uuid_, name, pooled);
  return own;
}

bool Meter::add(Ledger::Row holder, std::size_t bytes, std::size_t kept, bool is_bounded) {
  const Ledger::Row summed = bound();
  const auto most = [&](std::size_t ceiling) { return is_bounded ? excess(ceiling, kept) : kUnlimited; };
  // A refusal further on must leave no peak behind.
  if (is_bounded && !runs_.empty() && bytes > most(room())) return false;
  if (!ledger_.add(holder, bytes, summed, most(limit))) return false;
  for (auto run = runs_.begin(); run != runs_.end(); ++run) {
    if (run->ledger.add(run->rows[holder], bytes, run->rows[summed], most(run->limit))) continue;
    for (auto done = runs_.begin(); done != run; ++done) done->ledger.subtract(done->rows[holder], bytes);
    ledger_.subtract(holder, bytes);
    return false;
  }
  return true;
}

void Meter::refund(Ledger::Row holder, std::size_t bytes) {
  for (InRun& run : runs_) run.ledger.subtract(run.rows[holder], bytes);
  ledger_.subtract(holder, bytes);
}

std::size_t Meter::room_under(std::size_t own) {
  std::size_t least = own == kUnlimited ? kUnlimited : excess(own, ledger_.sum(bound()));
  for (InRun& run : runs_) {
    if (run.limit != kUnlimited)
      least = std::min(least, excess(run.limit, run.ledger.sum(run.rows[bound()])));
  }
  return least;
}

}  // namespace oakum
