// Takes the whole process off its cards with the driver's checkpoint, and brings it back.
#pragma once

#include <memory>

#include "neighbours/claim.hpp"

namespace oakum {

struct Departure {
  const char* reason;
  bool only_if_quiet = false;
  std::string neighbour = {};  // For whom, if for any.
};

struct Departed {
  std::size_t on_host = 0;
  std::string obstacle = {};  // Why it has stayed, having parked what it safely could.
};

// Throws OAKUM_IN_USE if another thread is using the GPU, or a graph is being captured.
Departed leave_card(const Departure& departure);

struct Return {
  const char* reason;
  bool waits_for_anybody = true;
  // Room to claim on one GPU beyond the process's own.
  int gpu = 0;
  std::size_t extra = 0;
  // A worker that follows the first of its service finds its room made, and waits behind nobody.
  bool follows = false;
};

struct Returned {
  std::size_t bytes = 0;
  std::vector<std::unique_ptr<neighbours::Claim>> claims;
};

// If it throws OAKUM_OUT_OF_MEMORY, nothing is lost.
Returned return_to_card(const Return& how);

// Claims `how.extra` for a worker whose context has stayed. Null if that context must leave for another
// first.
std::unique_ptr<neighbours::Claim> claim_for_weights(const Return& how);

bool is_away();

}  // namespace oakum
