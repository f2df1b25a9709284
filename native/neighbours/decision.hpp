// Who leaves for a claim, and whose turn it is. There is no I/O here, and no clock.
#pragma once

#include <vector>

#include "neighbours/entry.hpp"

namespace oakum::neighbours {

struct Decision {
  enum Verdict {
    kTake,
    kWait,
    kHopeless,  // It would not fit if all left who can.
    kGiveWay,   // Another claimant, who comes first, may be waiting for the room that this one holds.
  };

  Verdict verdict = kWait;
  // Who must be asked to. Each has the state that it is to reach, kParked or kAway, and what that frees.
  std::vector<Entry> leaving = {};
};

bool is_earlier(const Entry& one, const Entry& other);

// Whether it should have written by now, if it was asked to then.
bool is_silent(const Entry& entry, double asked_at, double now);

// One entry for each program and each service on the card, with what its workers hold.
std::vector<Entry> merge_groups(const std::vector<Entry>& entries, const Text<48>& card);

// `patience` is how long a claim waits at most.
Decision decide(const Entry& claim, std::size_t free, const std::vector<Entry>& entries, double now,
                double patience);

// Who holds the card and why they stay, in a sentence. Empty if no neighbour holds any.
std::string describe_holders(const Entry& claim, const std::vector<Entry>& entries, double now);

}  // namespace oakum::neighbours
