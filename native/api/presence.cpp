#include "api/presence.hpp"

#include <cmath>
#include <cstdlib>
#include <set>

#include "api/pools.hpp"
#include "api/sleep.hpp"
#include "core/clock.hpp"
#include "core/error.hpp"
#include "core/notices.hpp"
#include "driver/nvml.hpp"
#include "gate/stubs.hpp"
#include "neighbours/claim.hpp"

namespace oakum {
namespace {

using neighbours::State;

std::atomic<double> chosen_idle{0};
std::multiset<std::string>& reasons = *new std::multiset<std::string>;

double idle_of_the_run() {
  const char* given = std::getenv("OAKUM_IDLE");
  if (!given || tidied(given).empty()) return 0;
  try {
    return tidied(given) == "needed" ? INFINITY : parse_seconds("OAKUM_IDLE", given);
  } catch (const Error& error) {
    post_notice("refused", kNoParticularDevice, 0, error.what());
    return 0;
  }
}

}  // namespace

std::optional<double> idle_setting() {
  static const double inherited = idle_of_the_run();
  const double seconds = chosen_idle > 0 ? chosen_idle.load() : inherited;
  return seconds > 0 ? std::optional(seconds) : std::nullopt;
}

void set_idle(double seconds) { chosen_idle = seconds; }

std::shared_ptr<void> stay_while(const std::string& reason) {
  const std::lock_guard lock(registry_mutex());
  return {&reasons, [place = reasons.insert(reason)](void*) {
            const std::lock_guard again(registry_mutex());
            reasons.erase(place);
          }};
}

void stay_for_good(const std::string& reason) {
  const std::lock_guard lock(registry_mutex());
  if (!reasons.contains(reason)) reasons.insert(reason);
}

std::atomic<int> captures_under_way{0}, weights_mapped{0};

std::string reason_to_stay(bool but_for_weights) {
  if (!load_driver().Checkpoint) return "the driver has no checkpoints, which need version 570 or later";
  if (!gate::is_complete())
    return "a library reached the driver before oakum.install() or `oakum run --idle`";
  if (weights_mapped > 0 && !but_for_weights)
    return "it has shared weights mapped. Give the Service idle= instead";
  const std::lock_guard lock(registry_mutex());
  return reasons.empty() ? "" : *reasons.begin();
}

std::size_t counted_on(int gpu) { return existing_pool(gpu) ? memory_of(gpu).meter.total() : 0; }

std::vector<int> gpus_in_use() {
  std::vector<int> gpus;
  for (int index = 0; driver_started() && index < std::min(start_driver(), kMaxGpus); ++index) {
    if (Gpu::if_active(index) || counted_on(index) > 0) gpus.push_back(index);
  }
  return gpus;
}

Presence& Presence::own() {
  static auto* one = new Presence;
  return *one;
}

Presence::Presence() {
  neighbours::Identity identity = neighbours::identity();
  if (!identity.is_worker) identity.group = listing.id;
  neighbours::set_identity(identity);
  entry_.group = identity.group;
  entry_.role = identity.is_worker ? neighbours::Role::kWorker : neighbours::Role::kProgram;
  entry_.name = {identity.name};
  entry_.since = entry_.quiet_since = seconds_now();
}

void Presence::publish(bool measures) {
  const Inquiry inquiry;
  const bool present = inquiry && !(obstacles & kAway);  // The thread that has just left is still inside.
  std::vector<Share> shares;
  std::optional<std::size_t> listed[kMaxGpus];
  const std::vector<int> in_use = present ? gpus_in_use() : std::vector<int>();
  for (int gpu = 0; present && gpu < kMaxGpus; ++gpu) {
    // One that has only a pool so far may get a context at any moment, and must be there to be asked.
    if (!existing_pool(gpu) && !std::ranges::count(in_use, gpu)) continue;
    if (measures) listed[gpu] = own_on_card(Gpu::at(gpu).context.uuid);
    shares.push_back({gpu, counted_on(gpu)});
  }
  const std::lock_guard lock(mutex_);
  if (present && entry_.state == State::kPresent) {
    for (auto& [gpu, bytes, margin] : shares) {
      if (listed[gpu]) uncounted_[gpu] = excess(*listed[gpu], bytes);
      if (std::ranges::count(in_use, gpu))
        bytes += uncounted_[gpu].value_or(neighbours::usual_context(Gpu::at(gpu).context));
    }
    shares_ = shares;
    entry_.obstacle = {reason_to_stay(entry_.role == neighbours::Role::kWorker)};
  }
  write();
}

void Presence::move(State state, const std::vector<Share>& shares, double swap_seconds) {
  const std::lock_guard lock(mutex_);
  entry_.state = state;
  if (!shares.empty()) shares_ = shares;
  if (state == State::kAway) {
    for (const auto& [gpu, bytes, margin] : shares) uncounted_[gpu] = excess(bytes, counted_on(gpu));
  }
  if (swap_seconds > 0) {
    entry_.swap_seconds = swap_seconds;
    entry_.since = entry_.quiet_since = seconds_now();
  }
  write();
}

void Presence::note_work() {
  const std::lock_guard lock(mutex_);
  entry_.quiet_since = seconds_now();
}

double Presence::quiet_seconds() {
  const std::lock_guard lock(mutex_);
  return seconds_now() - entry_.quiet_since;
}

void Presence::write() {
  entry_.has_idle = idle_setting().has_value();
  std::vector<neighbours::Entry> entries;
  for (const auto& [gpu, bytes, margin] : shares_) {
    neighbours::Entry& entry = entries.emplace_back(entry_);
    entry.card = {Gpu::at(gpu).context.uuid};
    entry.on_host = parked_bytes(gpu);
    (entry.state == State::kAway ? entry.on_host : entry.on_card) += bytes;
  }
  listing.publish(entries);
}

}  // namespace oakum
