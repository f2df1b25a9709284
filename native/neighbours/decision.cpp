#include "neighbours/decision.hpp"

#include <map>
#include <ranges>
#include <set>
#include <utility>

#include "core/arithmetic.hpp"
#include "core/error.hpp"
#include "core/text.hpp"

namespace oakum::neighbours {
namespace {

// A service is quiet between requests. A program may only be between two steps.
constexpr double kQuietService = 0.1, kQuietProgram = 0.5;
constexpr double kFresh = 0.5, kSilence = 2;
// With turns of six swaps, two busy services keep six sevenths of the card's time.
constexpr double kSwapsInATurn = 6, kShortestTurn = 0.25, kUsualSwap = 0.8, kUsualParking = 0.1;
constexpr double kSlowestCopy = kGiB, kUsualCopy = 10.0 * kGiB;

// Empty if it will leave sooner or later.
std::string why_it_stays(const Entry& neighbour, const Entry& claim, double now) {
  if (!neighbour.has_idle) return "it has no idle setting";
  if (is_silent(neighbour, claim.since, now)) return "it does not answer";
  return neighbour.obstacle.str();
}

bool may_leave(const Entry& neighbour, const Entry& claim, double now) {
  return neighbour.on_card > 0 && why_it_stays(neighbour, claim, now).empty();
}

bool is_quiet(const Entry& neighbour) {
  return neighbour.updated - neighbour.quiet_since >=
         (neighbour.role == Role::kService ? kQuietService : kQuietProgram);
}

struct Shortfall {
  std::size_t bytes;
  // Whoever is away comes back fastest if it need not wait for a context to leave.
  bool keeps_room_for_a_context;

  // Whether so much is enough, if the contexts of `service` stay.
  bool is_met_beside(const Entry& service, std::size_t freed) const {
    return freed >= bytes + (keeps_room_for_a_context ? service.on_card - service.weights : 0);
  }
};

bool is_due(const Entry& neighbour, Shortfall shortfall, double now, double longest_turn) {
  if (!neighbour.is_resident() || now - neighbour.updated > kFresh) return false;
  if (is_quiet(neighbour) || neighbour.role != Role::kService) return is_quiet(neighbour);
  const double swap =
      shortfall.is_met_beside(neighbour, neighbour.weights)
          ? kUsualParking + neighbour.weights / kUsualCopy
          : (neighbour.swap_seconds ? neighbour.swap_seconds : kUsualSwap) + neighbour.on_card / kUsualCopy;
  const double turn = std::max(kShortestTurn, std::min(kSwapsInATurn * swap, longest_turn));
  return now - neighbour.since >= turn;
}

// The longest quiet go first, and none whose room is not needed after all. Nobody goes unless enough can.
// Contexts are small and slow to move, so those of the last to be used stay if the rest is enough.
std::vector<Entry> choose(std::vector<Entry> due, Shortfall shortfall) {
  std::ranges::sort(due, {},
                    [](const Entry& each) { return std::tuple(each.quiet_since, each.since, each.id); });
  std::size_t count = 0, sum = 0;
  while (count < due.size() && sum < shortfall.bytes) sum += due[count++].on_card;
  due.resize(sum < shortfall.bytes ? 0 : count);
  for (Entry& each : due | std::views::reverse) {
    if (each.state != State::kParked && sum - each.on_card >= shortfall.bytes)
      sum -= std::exchange(each.on_card, 0);
  }
  for (Entry& each : due | std::views::reverse) {
    const bool can_park = each.on_card > 0 && (each.weights > 0 || each.state == State::kParked);
    const bool parks = can_park && shortfall.is_met_beside(each, sum - each.on_card + each.weights);
    if (parks) sum -= std::exchange(each.on_card, each.weights) - each.weights;
    each.state = parks ? State::kParked : State::kAway;
  }
  std::erase_if(due, [](const Entry& each) { return each.on_card == 0; });
  return due;
}

// Whether a claim that comes before this one can never be met while those that wait keep what they hold, or
// would be met sooner with this one's room.
bool holds_up_another(const Entry& claim, std::size_t free, const std::vector<Entry>& entries,
                      const std::set<std::uint64_t>& waiting, double now) {
  const std::vector<Entry> groups = merge_groups(entries, claim.card);
  return std::ranges::any_of(entries, [&](const Entry& other) {
    if (other.state != State::kWaiting || other.card != claim.card || other.group == claim.group)
      return false;
    if (is_silent(other, 0, now) || !(other.role == Role::kAllocation || is_earlier(other, claim)))
      return false;
    std::size_t in_the_end = free, soon = free, own = 0;
    for (const Entry& each : groups) {
      const bool is_stuck =
          each.group == other.group || (each.role != Role::kProgram && waiting.contains(each.group));
      if (each.group == claim.group) own = each.on_card;
      if (is_stuck || !may_leave(each, other, now)) continue;
      in_the_end += each.on_card;
      if (each.state != State::kArriving && is_quiet(each)) soon += each.on_card;
    }
    return in_the_end < other.on_card || (soon < other.on_card && other.on_card <= soon + own);
  });
}

}  // namespace

bool is_earlier(const Entry& one, const Entry& other) {
  return std::pair(one.since, one.id) < std::pair(other.since, other.id);
}

bool is_silent(const Entry& entry, double asked_at, double now) {
  const bool is_copying = !entry.is_resident() && entry.state != State::kWaiting;
  const double copying = is_copying ? (entry.on_card + entry.on_host) / kSlowestCopy : 0;
  return now - std::max(entry.updated, asked_at) > kSilence + copying;
}

std::vector<Entry> merge_groups(const std::vector<Entry>& entries, const Text<48>& card) {
  std::map<std::uint64_t, Entry> groups;
  for (const Entry& each : entries) {
    if (each.is_claim() || each.card != card) continue;
    const auto [place, is_first] = groups.try_emplace(each.group, each);
    Entry& group = place->second;
    if (!is_first) {
      const Entry other = each.role == Role::kWorker ? each : std::exchange(group, each);
      group.on_card += other.on_card;
      group.on_host += other.on_host;
      group.swap_seconds = std::max(group.swap_seconds, other.swap_seconds);
    }
    if (group.role == Role::kWorker) group.state = State::kArriving;  // Its service has yet to speak.
  }
  std::vector<Entry> merged;
  for (const auto& [id, group] : groups) merged.push_back(group);
  return merged;
}

Decision decide(const Entry& claim, std::size_t free, const std::vector<Entry>& entries, double now,
                double patience) {
  std::size_t needed = claim.on_card;
  std::set<std::uint64_t> ahead, allocating, waiting{claim.group};
  bool is_in_flux = false;
  for (const Entry& other : entries) {
    if (!other.is_claim() || other.card != claim.card || other.id == claim.id) continue;
    const bool is_taking = other.state == State::kTaking, is_alive = !is_silent(other, 0, now);
    if (other.role == Role::kMeasuring && is_alive) return {};
    // Whoever is on the card may need memory to finish the very work that a return is waiting for.
    const bool is_ahead = is_alive && is_earlier(other, claim) &&
                          (claim.role != Role::kAllocation || other.role == Role::kAllocation);
    if (is_taking || is_ahead) needed += other.on_card;
    if (is_ahead && other.role == Role::kAllocation) ahead.insert(other.group);
    if (is_alive && other.role == Role::kAllocation) allocating.insert(other.group);
    if (is_alive) waiting.insert(other.group);
    is_in_flux |= is_taking && is_alive;  // What it has taken so far is counted twice.
  }
  if (free >= needed) return {Decision::kTake};

  std::size_t in_the_end = free, held_ahead = 0, on_its_way = free;
  bool is_in_the_way = false, is_any_away = false;
  std::vector<Entry> due;
  for (const Entry& each : merge_groups(entries, claim.card)) {
    if (each.group == claim.group) {
      // A program can leave while it waits. A service leaves only between requests.
      is_in_the_way = each.role != Role::kProgram && each.has_idle && each.on_card > 0;
    } else if (each.on_card == 0) {
      is_any_away |= each.on_host > 0;
    } else if (may_leave(each, claim, now)) {
      in_the_end += each.on_card;
      // A service that has been asked must finish its requests first, and one of those may be waiting too.
      if (each.state == State::kLeaving &&
          (each.role == Role::kProgram || !allocating.contains(each.group))) {
        on_its_way += each.on_card;
      } else if (ahead.contains(each.group)) {
        held_ahead += each.on_card;
      } else {
        due.push_back(each);
      }
    }
  }
  // What a neighbour wrote before it was asked may be far less than it holds.
  const auto is_yet_to_answer = [&](const Entry& each) {
    return each.card == claim.card && each.has_idle && each.is_resident() && each.updated < claim.since &&
           !is_silent(each, claim.since, now);
  };
  if (is_in_flux) return {};
  if (in_the_end < claim.on_card)
    return {std::ranges::any_of(entries, is_yet_to_answer) ? Decision::kWait : Decision::kHopeless};
  if (claim.role == Role::kAllocation && is_in_the_way && !ahead.empty() && in_the_end - held_ahead < needed)
    return {Decision::kGiveWay};
  if (claim.role == Role::kWake && holds_up_another(claim, free, entries, waiting, now))
    return {Decision::kGiveWay};
  const Shortfall shortfall{excess(needed, on_its_way), is_any_away};
  const double longest_turn = patience / 2 / static_cast<double>(waiting.size());
  std::erase_if(due, [&](const Entry& each) { return !is_due(each, shortfall, now, longest_turn); });
  return {Decision::kWait, choose(due, shortfall)};
}

std::string describe_holders(const Entry& claim, const std::vector<Entry>& entries, double now) {
  std::vector<Entry> holders = merge_groups(entries, claim.card);
  std::ranges::sort(holders, std::greater(), &Entry::on_card);
  std::string text;
  for (const Entry& each : holders) {
    if (each.group == claim.group || each.on_card == 0) continue;
    std::string why = why_it_stays(each, claim, now);
    if (why.empty())
      why = each.updated - each.quiet_since < kQuietProgram ? "it is busy" : "its room would not be enough";
    text += join(text.empty() ? "Neighbours on the card: " : "; ", in_quotes(each.name.str()), " (pid ",
                 each.pid, ") holds ", format_size(each.on_card), " and stays because ", why);
  }
  return text.empty() ? text : text + ".";
}

}  // namespace oakum::neighbours
