#include "neighbours/claim.hpp"

#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <utility>

#include "core/arithmetic.hpp"
#include "core/clock.hpp"
#include "core/error.hpp"
#include "core/notices.hpp"
#include "core/text.hpp"
#include "driver/nvml.hpp"
#include "neighbours/waiting.hpp"

namespace oakum::neighbours {
namespace {

constexpr double kUsualPatience = 30, kAnswerWait = 0.25;
// Entries are read this often, neighbours asked less often, and NVML only if something has changed.
constexpr double kLook = 0.005, kAsk = 0.05, kMeasure = 0.25;

Identity& own_identity = *new Identity;
std::atomic<std::uint64_t> own_group{0};  // For use under the pool's lock.
std::atomic<unsigned> alerts{0};
thread_local int claims_granted;

// Such as "python train.py".
std::string command_name() {
  std::ifstream words("/proc/self/cmdline");
  std::string name;
  int count = 0;
  for (std::string word; count < 2 && std::getline(words, word, '\0') && word != "-c";) {
    if (!word.starts_with('-'))
      name += (count++ ? " " : "") + std::filesystem::path(word).filename().string();
  }
  return name;
}

Entry new_claim(const Context& context, Role role) {
  const Identity own = identity();
  Entry entry;
  entry.group = own.group;
  entry.role = role;
  entry.state = State::kWaiting;
  entry.since = seconds_now();
  entry.card = {context.uuid};
  entry.name = {own.name};
  return entry;
}

// It changes when the card's free memory is likely to have.
std::size_t fingerprint(const std::vector<Entry>& entries, const Entry& claim) {
  std::size_t sum = 0;
  for (const Entry& each : entries)
    sum += each.id == claim.id || (each.is_claim() && each.state != State::kTaking) ? 0 : each.on_card + 1;
  return sum;
}

// With `silent` it waits for answers, but not for those listed there, and adds to the list. Whoever is away
// or on the move allocates nothing, and will find the message later.
std::vector<Entry> ask_around(const Entry* claim, Message::Verb verb, std::vector<std::uint64_t>* silent) {
  const double asked_at = seconds_now();
  const auto is_concerned = [&](const Entry& each) {
    return !each.is_claim() && (!claim || each.card == claim->card);
  };
  const auto is_awaited = [&](const Entry& each) {
    return silent && is_concerned(each) && each.is_resident() && each.updated < asked_at &&
           !std::ranges::count(*silent, each.id);
  };
  std::vector<Entry> entries = read_entries();
  for (const Entry& each : entries) {
    if (is_concerned(each))
      send(each.id, {claim && each.group != claim->group ? verb : Message::kReport, {}});
  }
  while (std::ranges::any_of(entries, is_awaited) && seconds_now() < asked_at + kAnswerWait) {
    pause_for(0.0005);
    entries = read_entries();
  }
  for (const Entry& each : entries) {
    if (is_awaited(each)) silent->push_back(each.id);
  }
  return entries;
}

}  // namespace

Identity identity() {
  const std::lock_guard lock(registry_mutex());
  Identity known = own_identity;
  if (known.name.empty()) known.name = command_name();
  return known;
}

void set_identity(const Identity& identity) {
  const std::lock_guard lock(registry_mutex());
  own_identity = identity;
  own_group = identity.group;
}

double patience() {
  const char* given = std::getenv("OAKUM_WAIT");
  try {
    return given && !tidied(given).empty() ? parse_seconds("OAKUM_WAIT", given) : kUsualPatience;
  } catch (const Error& error) {
    post_notice("refused", kNoParticularDevice, 0, error.what());
    return kUsualPatience;
  }
}

Claim::Claim(const Context& context, Role role) : gpu_(context.index), entry_(new_claim(context, role)) {
  entry_.id = listing_.id;
}

Claim::~Claim() { publish(State::kAway); }

void Claim::publish(State state) {
  claims_granted += (state == State::kTaking) - (entry_.state == State::kTaking);
  entry_.state = state;
  if (state != State::kAway) listing_.publish({entry_});
}

std::vector<Entry> Claim::survey(Message::Verb verb, bool waits) {
  return ask_around(&entry_, verb, waits ? &silent_ : nullptr);
}

void Claim::measure(const std::vector<Entry>& entries) {
  free_ = free_on_card(entry_.card.str()).value_or(0);
  measured_with_ = fingerprint(entries, entry_);
  measured_at_ = seconds_now();
}

// Each claimant writes before it reads, so of two that take at once at least one sees the other.
Decision Claim::confirm() {
  publish(State::kTaking);
  const std::vector<Entry> entries = survey(Message::kReport, true);
  measure(entries);
  const Decision decision = decide(entry_, free_, entries, seconds_now(), patience());
  if (decision.verdict != Decision::kTake) publish(State::kWaiting);
  return decision;
}

void Claim::ask_to_leave(const std::vector<Entry>& neighbours, double deadline) {
  for (const Entry& each : neighbours) {
    const bool parks = each.state == State::kParked;
    send(each.id, {parks ? Message::kPark : Message::kLeave, entry_.name, deadline});
    if (!asked_.emplace(each.id, each.state).second) continue;
    post_event("make_room", "neighbour", gpu_, each.on_card,
               join("Asked ", in_quotes(each.name.str()), " (pid ", each.pid, ") to ",
                    parks ? "take its weights off " : "leave ", device_name(gpu_), "."));
  }
}

Claim::Outcome Claim::await(std::size_t bytes, double deadline, bool waits_for_anybody) {
  const Waiting waiting;
  entry_.on_card = bytes;
  has_waited_ = false;
  expect_claims();
  double asked_at = seconds_now();
  bool has_said = false, may_ask = true;
  for (Decision decision = confirm(); decision.verdict != Decision::kTake;) {
    has_waited_ = true;
    if (decision.verdict == Decision::kGiveWay) return kGaveWay;
    if (decision.verdict == Decision::kHopeless && !waits_for_anybody) return kRefused;
    if (entry_.role == Role::kAllocation && (obstacles & kAway)) return kMoved;
    if (seconds_now() > deadline || is_exiting()) return kRefused;
    if (decision.verdict == Decision::kHopeless && !std::exchange(has_said, true)) {
      post_notice("wait", gpu_, bytes,
                  join("Waiting for ", format_size(bytes), " of ", device_name(gpu_), ", which has ",
                       format_size(free_), " free. ", describe_holders()));
    }
    if (!decision.leaving.empty() && !std::exchange(has_trimmed_, true)) {
      survey(Message::kTrim, true);
    } else {
      if (!decision.leaving.empty() && std::exchange(may_ask, false))
        ask_to_leave(decision.leaving, deadline);
      if (!waiting.pause_unless_interrupted(decision.verdict == Decision::kHopeless ? kAsk : kLook))
        return kRefused;
    }

    const bool asks = seconds_now() > asked_at + kAsk;
    if (asks) {
      asked_at = seconds_now();
      may_ask = true;
      publish(State::kWaiting);
    }
    const std::vector<Entry> entries = asks ? survey(Message::kReport, false) : read_entries();
    if (fingerprint(entries, entry_) != measured_with_ || seconds_now() > measured_at_ + kMeasure)
      measure(entries);
    decision = decide(entry_, free_, entries, seconds_now(), patience());
    if (decision.verdict != Decision::kWait && !(has_said && decision.verdict == Decision::kHopeless))
      decision = confirm();
  }
  return kGranted;
}

void Claim::keep_still(std::size_t bytes) {
  entry_.on_host = bytes;
  const auto is_no_rival = [&](const Entry& each) {
    return each.role != Role::kMeasuring || each.state != State::kTaking || each.card != entry_.card ||
           each.id == entry_.id || is_silent(each, 0, seconds_now());
  };
  // One at a time. Of two that see each other, the later steps back.
  for (;; pause_for(kLook)) {
    publish(State::kTaking);
    std::vector<Entry> rivals = read_entries();
    std::erase_if(rivals, is_no_rival);
    if (rivals.empty()) break;
    if (std::ranges::any_of(rivals, [&](const Entry& each) { return is_earlier(each, entry_); }))
      publish(State::kWaiting);
  }
  survey(Message::kReport, true);
}

std::string Claim::describe_holders() const {
  return neighbours::describe_holders(entry_, read_entries(), seconds_now());
}

std::size_t usual_context(const Context& context) { return std::min(512 * kMiB, context.total / 16); }

std::unique_ptr<Listing> announce_context(const Context& context) {
  if (claims_granted || context.active()) return nullptr;
  Entry entry = new_claim(context, Role::kStarting);
  entry.state = State::kTaking;
  entry.on_card = usual_context(context);
  auto listing = std::make_unique<Listing>(false);
  listing->publish({entry});
  expect_claims();
  return listing;
}

std::vector<Entry> survey_all() {
  std::vector<std::uint64_t> silent;
  return ask_around(nullptr, Message::kReport, &silent);
}

bool has_neighbours(const Context& context) {
  return std::ranges::any_of(read_entries(), [&](const Entry& each) {
    return each.group != own_group && each.card.str() == context.uuid;
  });
}

void expect_claims() { ++alerts; }

bool is_claimed(const Context& context, std::size_t bytes) {
  unsigned seen = alerts.load(std::memory_order_relaxed);
  if (!seen || claims_granted) return false;
  std::size_t claimed = 0;
  bool any = false;
  for (const Entry& each : read_entries()) {
    if (each.role == Role::kStarting) continue;
    any |= each.is_claim();
    if (each.state != State::kTaking || each.card.str() != context.uuid) continue;
    if (each.role == Role::kMeasuring && !is_silent(each, 0, seconds_now())) return true;
    // A service's workers share its room, but a restore that one of them has begun cannot be repeated.
    if (each.group != own_group || (each.role == Role::kReturn && each.pid != getpid()))
      claimed += each.on_card;
  }
  if (!any) alerts.compare_exchange_strong(seen, 0);
  return claimed && excess(free_on_card(context.uuid).value_or(kUnlimited), claimed) < bytes;
}

}  // namespace oakum::neighbours
