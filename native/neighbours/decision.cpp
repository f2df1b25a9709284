#include "neighbours/decision.hpp"

#include <map>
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
constexpr double kSwapsInATurn = 6, kShortestTurn = 0.25, kUsualSwap = 0.8;
constexpr double kSlowestCopy = kGiB, kUsualCopy = 10.0 * kGiB;

// Empty if it will leave sooner or later.
std::string why_it_stays(const Entry& neighbour, const Entry& claim, double now) {
  if (!neighbour.has_idle) return "it has no idle setting";
  if (is_silent(neighbour, claim.since, now)) return "it does not answer";
  return neighbour.obstacle.str();
}

bool is_due(const Entry& neighbour, double now, double longest_turn) {
  if (neighbour.state != State::kPresent || now - neighbour.updated > kFresh) return false;
  const double quiet = neighbour.updated - neighbour.quiet_since;
  if (neighbour.role != Role::kService) return quiet >= kQuietProgram;
  const double swap =
      (neighbour.swap_seconds ? neighbour.swap_seconds : kUsualSwap) + neighbour.on_card / kUsualCopy;
  const double turn = std::max(kShortestTurn, std::min(kSwapsInATurn * swap, longest_turn));
  return quiet >= kQuietService || now - neighbour.since >= turn;
}

// The longest quiet go first, and none whose room is not needed after all. Nobody goes unless enough can.
std::vector<Entry> choose(std::vector<Entry> due, std::size_t shortfall) {
  std::ranges::sort(due, {},
                    [](const Entry& each) { return std::tuple(each.quiet_since, each.since, each.id); });
  std::size_t count = 0, sum = 0;
  while (count < due.size() && sum < shortfall) sum += due[count++].on_card;
  due.resize(sum < shortfall ? 0 : count);
  for (std::size_t at = due.size(); at-- > 0;) {
    if (sum - due[at].on_card < shortfall) continue;
    sum -= due[at].on_card;
    due.erase(due.begin() + static_cast<std::ptrdiff_t>(at));
  }
  return due;
}

}  // namespace

bool is_earlier(const Entry& one, const Entry& other) {
  return std::pair(one.since, one.id) < std::pair(other.since, other.id);
}

bool is_silent(const Entry& entry, double asked_at, double now) {
  const bool is_copying = entry.state != State::kPresent && entry.state != State::kWaiting;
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
  std::set<std::uint64_t> ahead, waiting{claim.group};
  bool is_in_flux = false;
  for (const Entry& other : entries) {
    if (!other.is_claim() || other.card != claim.card || other.id == claim.id) continue;
    const bool is_taking = other.state == State::kTaking, is_alive = !is_silent(other, 0, now);
    if (other.role == Role::kMeasuring && is_alive) return {};
    // Whoever is on the card may need memory to finish the very work that a return is waiting for.
    const bool is_ahead = is_alive && is_earlier(other, claim) &&
                          (claim.role == Role::kReturn || other.role == Role::kAllocation);
    if (is_taking || is_ahead) needed += other.on_card;
    if (is_ahead && other.role == Role::kAllocation) ahead.insert(other.group);
    if (is_alive) waiting.insert(other.group);
    is_in_flux |= is_taking && is_alive;  // What it has taken so far is counted twice.
  }
  if (free >= needed) return {Decision::kTake};

  std::size_t in_the_end = free, held_ahead = 0, on_its_way = free;
  bool is_in_the_way = false;
  std::vector<Entry> due;
  for (const Entry& each : merge_groups(entries, claim.card)) {
    if (each.group == claim.group) {
      // A program can leave while it waits. A service leaves only between requests.
      is_in_the_way = each.role != Role::kProgram && each.has_idle && each.on_card > 0;
    } else if (each.on_card > 0 && why_it_stays(each, claim, now).empty()) {
      in_the_end += each.on_card;
      if (each.state == State::kLeaving) {
        on_its_way += each.on_card;
      } else if (ahead.contains(each.group)) {
        held_ahead += each.on_card;
      } else if (is_due(each, now, patience / 2 / static_cast<double>(waiting.size()))) {
        due.push_back(each);
      }
    }
  }
  // What a neighbour wrote before it was asked may be far less than it holds.
  const auto is_yet_to_answer = [&](const Entry& each) {
    return each.card == claim.card && each.has_idle && each.state == State::kPresent &&
           each.updated < claim.since && !is_silent(each, claim.since, now);
  };
  if (is_in_flux) return {};
  if (in_the_end < claim.on_card)
    return {std::ranges::any_of(entries, is_yet_to_answer) ? Decision::kWait : Decision::kHopeless};
  if (claim.role == Role::kAllocation && is_in_the_way && !ahead.empty() && in_the_end - held_ahead < needed)
    return {Decision::kGiveWay};
  return {Decision::kWait, choose(due, excess(needed, on_its_way))};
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
