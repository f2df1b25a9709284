// The `oakum run` commands that this process is inside. Each has a limit on the sum of its processes.
#pragma once

#include "core/text.hpp"
#include "pool/ledger.hpp"

namespace oakum {

struct Run {
  Ledger& ledger;
  std::optional<Amount> limit;
};

// From OAKUM_RUNS, outermost first. One that has ended is left out.
const std::vector<Run>& enclosing_runs();
// The least of their limits and the process's own, on a GPU with `total` bytes.
std::optional<std::size_t> limit_in_runs(const std::optional<Amount>& own, std::size_t total);
// Counts `bytes` for the holder in each run, in place of what this process counted for it before. It is for
// memory that the process keeps alive without using CUDA.
void count_in_runs(const std::string& gpu, const std::string& holder, std::size_t bytes);

}  // namespace oakum
