// A claim on a card's memory: it asks neighbours to make room, and keeps that room for as long as it lives.
#pragma once

#include <memory>
#include <optional>
#include <set>

#include "driver/context.hpp"
#include "neighbours/decision.hpp"
#include "neighbours/folder.hpp"

namespace oakum::neighbours {

// This process, as its neighbours know it. Only a worker has a service, whose id is its group.
struct Identity {
  std::uint64_t group = 0;
  std::string name;
  bool is_worker = false;
};

Identity identity();
void set_identity(const Identity& identity);

// How long a call waits for room: OAKUM_WAIT, or 30 s.
double patience();

class Claim {
 public:
  enum Outcome { kGranted, kRefused, kGaveWay, kMoved };

  Claim(const Context& context, Role role);
  ~Claim();
  Claim(const Claim&) = delete;

  // If it `waits_for_anybody`, it waits even when no neighbour can help. kMoved says that this very process
  // has left the card meanwhile, for an earlier claim.
  Outcome await(std::size_t bytes, double deadline, bool waits_for_anybody);
  // Puts it ahead of those that are waiting.
  void go_first() { entry_.since -= patience(); }
  // For kMeasuring. `bytes` tells the others how long that may take.
  void keep_still(std::size_t bytes);
  // In the last `await`.
  bool has_waited() const { return has_waited_; }
  // When it was last read.
  std::size_t free() const { return free_; }
  std::string describe_holders() const;

 private:
  void publish(State state);
  std::vector<Entry> survey(Message::Verb verb, bool waits);
  void measure(const std::vector<Entry>& entries);
  Decision confirm();
  void ask_to_leave(const std::vector<Entry>& neighbours, double deadline);

  const int gpu_;
  Listing listing_{false};
  Entry entry_;
  std::size_t free_ = 0, measured_with_ = 0;
  double measured_at_ = 0;
  bool has_trimmed_ = false, has_waited_ = false;
  std::set<std::pair<std::uint64_t, State>> asked_;
  std::vector<std::uint64_t> silent_;
};

// A guess at its size, for where NVML does not tell.
std::size_t usual_context(const Context& context);
// Hold it while making a context, which is slow, and which a process may do before any neighbour knows of it.
// Take it under no lock.
std::unique_ptr<Listing> announce_context(const Context& context);

// Everybody's entries, made afresh by all who answer soon.
std::vector<Entry> survey_all();
// Whether the card has any neighbour. It asks nobody.
bool has_neighbours(const Context& context);

// From now on allocations look out for claims, until there are none.
void expect_claims();
// Whether taking so much would eat into the room that a neighbour is taking. Usually it is one load.
bool is_claimed(const Context& context, std::size_t bytes);

}  // namespace oakum::neighbours
