#include "api/leaving.hpp"

#include <unistd.h>

#include <map>
#include <utility>

#include "api/pools.hpp"
#include "api/presence.hpp"
#include "api/sleep.hpp"
#include "core/clock.hpp"
#include "core/error.hpp"
#include "core/host_memory.hpp"
#include "core/notices.hpp"
#include "driver/nvml.hpp"
#include "gate/absence.hpp"
#include "neighbours/waiting.hpp"

namespace oakum {
namespace {

using neighbours::Claim;
using neighbours::State;

constexpr unsigned kLockMilliseconds = 1000;
// A restore takes a few MiB more than NVML lists for the process.
constexpr std::size_t kMargin = 32 * kMiB;
// The kernel and the program need some too.
constexpr std::size_t kHostReserve = 256 * kMiB;
// A library that has been refused makes several more calls as it unwinds, and they must not each wait.
constexpr double kUnwindingSeconds = 1;
// Its service can leave again only once it has stopped waiting.
constexpr double kFollowerWait = 1;

struct Absence {
  std::mutex mutex;  // Held to leave, and to return.
  std::vector<Share> shares;
  double leaving_seconds = 0;
  std::atomic<bool> is_claiming{false};
  std::atomic<double> refused_at{-kUnwindingSeconds};
  std::string loss;
  bool has_left_before = false;
};

Absence& absence = *new Absence;

const Context& context_of(const Share& share) { return Gpu::at(share.gpu).context; }

[[noreturn]] void refuse_return(int gpu, std::size_t needed, const Claim& claim) {
  const std::string holders = claim.describe_holders();
  fail(OAKUM_OUT_OF_MEMORY, gpu, "Cannot return to ", device_name(gpu), ": this process needs ",
       format_size(needed), ", and ", format_size(claim.free()),
       " is free. The host still has it all, and the next call tries again.", holders.empty() ? "" : " ",
       holders);
}

std::size_t sum(const std::vector<Share>& shares) {
  std::size_t bytes = 0;
  for (const Share& share : shares) bytes += share.bytes + parked_bytes(share.gpu);
  return bytes;
}

// Raises kAway for good, since the driver has no way back from here.
void lose(const char* call, cu::Result result) {
  absence.loss = join("This process's GPU state is lost: ", call, " failed with error ", result,
                      ". Every CUDA call now fails. Save what is on the host, and start the program again.");
  obstacles |= kAway | kLost;
  post_notice("lost", kNoParticularDevice, 0, absence.loss);
}

// What one card showed before the checkpoint.
struct Reading {
  std::size_t free, counted;
  std::optional<std::size_t> listed;
};

// Where NVML does not list this process, only the change in the card's free memory tells what it holds.
std::map<int, Claim> keep_unlisted_cards_still(const std::vector<int>& gpus) {
  std::map<int, Claim> measuring;
  for (const int gpu : gpus) {
    const Context& context = Gpu::at(gpu).context;
    const std::size_t counted = counted_on(gpu);
    const std::optional<std::size_t> listed = own_on_card(context.uuid);
    if (listed && *listed + kMargin >= counted)
      continue;  // With less, it is a namesake outside the container.
    measuring.try_emplace(gpu, context, neighbours::Role::kMeasuring).first->second.keep_still(counted);
  }
  return measuring;
}

// Returns the obstacle, if there is one.
std::string checkpoint(const std::vector<int>& gpus, std::map<int, Claim>& measuring) {
  std::vector<Reading> before;
  std::size_t needed_on_host = kHostReserve;
  for (const int gpu : gpus) {
    const Context& context = Gpu::at(gpu).context;
    std::optional<std::size_t> listed;
    if (measuring.contains(gpu)) {
      measuring.at(gpu).keep_still(counted_on(gpu));  // Parking may have outlasted the claim.
    } else {
      listed = own_on_card(context.uuid);
    }
    const std::optional<std::size_t> free = free_on_card(context.uuid);
    if (!free) return "NVML does not tell the card's free memory, so a return could not be sure of its room";
    const Reading& reading = before.emplace_back(*free, counted_on(gpu), listed);
    needed_on_host += reading.listed.value_or(std::min(reading.counted + kGiB, context.total - *free));
  }
  if (const std::size_t room = room_on_host(); room < needed_on_host)
    return join("it needs ", format_size(needed_on_host), " of host memory, and ", format_size(room),
                " is available");

  const cu::Api& api = load_driver();
  gate::prepare_answers();
  const std::size_t anonymous = anonymous_memory();
  const cu::LockArguments arguments{kLockMilliseconds, {}};
  cu::Result result = api.Lock(getpid(), &arguments);
  if (result == cu::kNotReady)
    fail(OAKUM_IN_USE, kNoParticularDevice, "The GPU still has work of this process.");
  if (result == cu::kSuccess && (result = api.Checkpoint(getpid(), nullptr)) != cu::kSuccess) {
    if (const cu::Result stuck = api.Unlock(getpid(), nullptr)) lose("cuCheckpointProcessUnlock", stuck);
  }
  if (!absence.loss.empty()) return "its GPU state is lost";
  if (result != cu::kSuccess) {  // After one failure the driver fails every later checkpoint.
    const std::string obstacle = join("the driver refused its checkpoint with ", describe_result(result));
    return stay_for_good(obstacle), obstacle;
  }
  obstacles |= kAway;

  // Strangers move the first figure, and this one's threads the second. Too little would be fatal.
  const std::size_t grown = gpus.size() == 1 ? excess(anonymous_memory(), anonymous) : 0;
  absence.shares.clear();
  for (std::size_t at = 0; at < gpus.size(); ++at) {
    const auto& [free, counted, listed] = before[at];
    const Context& context = Gpu::at(gpus[at]).context;
    const std::size_t parked = parked_bytes(gpus[at]);
    std::size_t margin = std::min(kMargin, context.total / 256);
    const bool was_full = free < parked + margin;
    const std::size_t freed =
        listed && !was_full ? 0 : excess(free_on_card(context.uuid).value_or(context.total), free);
    const bool do_agree =
        grown > 0 && grown >= counted && std::max(freed, grown) - std::min(freed, grown) < margin;
    const std::size_t least = do_agree ? 0 : counted + neighbours::usual_context(context);
    const std::size_t bytes =
        listed.value_or(std::min(std::max({freed, grown, least}), context.total - free));
    // A process that had filled the card must not wait for more than there is.
    if (was_full && freed >= bytes) margin = std::min(margin, excess(free + freed, bytes + parked));
    absence.shares.push_back({gpus[at], bytes, margin});
  }
  return "";
}

// A card that was granted may fill while the next is waited for, so it ends with a round that needs no wait.
void claim_room(const Return& how, double deadline, Returned& returned) {
  absence.is_claiming = true;
  const OnExit done([] { absence.is_claiming = false; });
  for (bool has_waited = true; std::exchange(has_waited, false);) {
    for (std::size_t at = 0; at < absence.shares.size(); ++at) {
      const Share& share = absence.shares[at];
      if (at == returned.claims.size()) {
        returned.claims.push_back(std::make_unique<Claim>(context_of(share), neighbours::Role::kReturn));
        if (how.follows) returned.claims.back()->go_first();
      }
      Claim& claim = *returned.claims[at];
      const std::size_t needed = sum({share}) + share.margin + (share.gpu == how.gpu ? how.extra : 0);
      if (at + 1 < returned.claims.size()) {
        if (claim.await(needed, 0, how.waits_for_anybody) == Claim::kGranted) continue;
        returned.claims.resize(at + 1);  // To wait with a later card in hand could deadlock.
      }
      if (claim.await(needed, deadline, how.waits_for_anybody) != Claim::kGranted)
        refuse_return(share.gpu, needed, claim);
      has_waited |= at > 0 && claim.has_waited();
    }
  }
}

// Another thread may be waiting for the same room, and its deadline is no later than ours.
std::unique_lock<std::mutex> await_turn() {
  std::unique_lock lock(absence.mutex, std::defer_lock);
  for (std::optional<neighbours::Waiting> waiting; is_away() && !lock.try_lock();) {
    if (!waiting) waiting.emplace();
    if (waiting->pause_unless_interrupted(0.001) || !absence.is_claiming) continue;
    absence.refused_at = seconds_now();
    fail(OAKUM_OUT_OF_MEMORY, kNoParticularDevice,
         "A signal ended the wait for room on the card. The host still has it all, and the next call tries "
         "again.");
  }
  return lock;
}

void restore() {
  const cu::Api& api = load_driver();
  if (const cu::Result result = api.Restore(getpid(), nullptr))
    return lose("cuCheckpointProcessRestore", result);
  if (const cu::Result result = api.Unlock(getpid(), nullptr)) lose("cuCheckpointProcessUnlock", result);
}

void throw_if_lost() {
  if (!absence.loss.empty())
    fail(OAKUM_CONTEXT_LOST, absence.shares.empty() ? 0 : absence.shares[0].gpu, absence.loss);
}

}  // namespace

bool is_away() { return (obstacles & kAway) && !forked_from_driver(); }

Departed leave_card(const Departure& departure) {
  if (is_away() || !driver_started() || is_exiting()) return {};
  const std::lock_guard lock(absence.mutex);
  if (is_away()) return {};
  const double began = seconds_now();
  // Starting NVML takes the loader's lock, which a thread that we keep out may hold.
  if (const Inquiry present; present) {
    for (const int gpu : gpus_in_use()) free_on_card(Gpu::at(gpu).context.uuid);
  }
  const Exclusion exclusion(departure.only_if_quiet);
  if (captures_under_way > 0)
    fail(OAKUM_IN_USE, kNoParticularDevice, "Cannot leave while a CUDA graph is being captured.");
  std::vector<int> gpus = gpus_in_use();
  if (gpus.empty()) return {};
  // So that two processes claim their cards in the same order.
  std::ranges::sort(gpus, {}, [](int gpu) { return Gpu::at(gpu).context.uuid; });
  end_absence = [] { return_to_card({"call"}); };

  Departed departed{0, reason_to_stay()};
  Presence& presence = Presence::own();
  presence.publish(false);
  if (departed.obstacle.empty()) presence.move(State::kLeaving, {});
  const OnExit settle([&] {
    is_away() ? presence.move(State::kAway, absence.shares) : presence.move(State::kPresent, {});
    presence.publish(false);
  });
  try {
    // Before parking, which would otherwise spoil the figures of a neighbour that is leaving too.
    auto measuring = keep_unlisted_cards_still(departed.obstacle.empty() ? gpus : std::vector<int>());
    // Without the gate nothing would wake it, and only the program knows that it is safe to sleep.
    for (const int gpu : gpus) {
      departed.on_host += gate::is_complete() || !departure.only_if_quiet ? park(gpu).parked : 0;
    }
    if (departed.obstacle.empty()) departed.obstacle = checkpoint(gpus, measuring);
  } catch (const Error& error) {
    if (error.status != OAKUM_OUT_OF_MEMORY) throw;
    departed.obstacle = "the host has too little memory for it";
  }
  if (!departed.obstacle.empty()) return departed;

  // Handlers run in reverse, so this tells of the exit before the libraries that have started since.
  if (!std::exchange(absence.has_left_before, true)) close_driver_at_exit();
  absence.leaving_seconds = seconds_now() - began;
  const std::string whom = departure.neighbour.empty() ? "" : " for " + in_quotes(departure.neighbour);
  for (const Share& share : absence.shares) {
    post_event("leave", departure.reason, share.gpu, sum({share}),
               join("Left ", device_name(share.gpu), whom, "."), absence.leaving_seconds);
  }
  return {sum(absence.shares)};
}

Returned return_to_card(const Return& how) {
  const double asked_at = seconds_now();
  const bool is_unwinding = asked_at < absence.refused_at + kUnwindingSeconds;
  const double deadline =
      is_unwinding || is_exiting() ? 0 : asked_at + (how.follows ? kFollowerWait : neighbours::patience());
  const std::unique_lock lock = await_turn();
  Returned returned;
  if (!lock || !is_away()) return returned;
  throw_if_lost();
  try {
    claim_room(how, deadline, returned);
  } catch (const Error&) {
    if (deadline > 0) absence.refused_at = seconds_now();
    throw;
  }

  const double began = seconds_now();
  const Bypass bypass;
  Presence& presence = Presence::own();
  presence.move(State::kArriving, {});
  restore();
  if (!absence.loss.empty()) presence.move(State::kAway, {});
  throw_if_lost();
  const OnExit settle([&] {
    gate::catch_up();
    presence.move(State::kPresent, {}, absence.leaving_seconds + seconds_now() - began);
    presence.publish(false);
  });
  returned.bytes = sum(absence.shares);
  for (const Share& share : absence.shares) {
    const std::size_t bytes = sum({share});
    wake(share.gpu);
    post_event("return", how.reason, share.gpu, bytes, join("Returned to ", device_name(share.gpu), "."),
               seconds_now() - asked_at);
  }
  return returned;
}

std::unique_ptr<Claim> claim_for_weights(const Return& how) {
  const Context& context = Gpu::at(how.gpu).context;
  auto claim = std::make_unique<Claim>(context, neighbours::Role::kWake);
  const Claim::Outcome outcome =
      claim->await(how.extra, seconds_now() + neighbours::patience(), how.waits_for_anybody);
  if (outcome == Claim::kRefused) refuse_return(how.gpu, how.extra, *claim);
  return outcome == Claim::kGranted ? std::move(claim) : nullptr;
}

}  // namespace oakum
