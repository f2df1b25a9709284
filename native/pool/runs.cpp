#include "pool/runs.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <sstream>

#include "core/arithmetic.hpp"
#include "core/process.hpp"

namespace oakum {

const std::vector<Run>& enclosing_runs() {
  const std::lock_guard lock(registry_mutex());
  static const auto* runs = [] {
    std::vector<Run> found;
    const char* listed = std::getenv("OAKUM_RUNS");
    std::istringstream entries(listed ? listed : "");
    for (std::string limit, path; std::getline(entries, limit, '=') && std::getline(entries, path, ':');) {
      if (access(path.c_str(), F_OK) != 0) continue;
      const bool is_limited = !limit.empty() && tidied(limit) != "none" && tidied(limit) != "unlimited";
      found.push_back({Ledger::open_for_good(path),
                       is_limited ? parse_amount("OAKUM_RUNS", limit) : std::optional<Amount>()});
    }
    return new std::vector<Run>(std::move(found));
  }();
  return *runs;
}

std::optional<std::size_t> limit_in_runs(const std::optional<Amount>& own, std::size_t total) {
  std::optional<std::size_t> least;
  if (own) least = own->of(total);
  for (const Run& run : enclosing_runs()) {
    if (run.limit) least = std::min(least.value_or(kUnlimited), run.limit->of(total));
  }
  return least;
}

void count_in_runs(const std::string& gpu, const std::string& holder, std::size_t bytes) {
  for (const Run& run : enclosing_runs()) {
    run.ledger.join();
    run.ledger.set(run.ledger.row(gpu, holder, false), bytes);
  }
}

}  // namespace oakum
