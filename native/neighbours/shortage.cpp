#include "neighbours/shortage.hpp"

#include <utility>

#include "core/arithmetic.hpp"
#include "core/clock.hpp"
#include "core/notices.hpp"
#include "core/text.hpp"
#include "driver/nvml.hpp"

namespace oakum {
namespace {

using neighbours::Claim;

constexpr double kRecent = 5;

Refusal& last_refusal = *new Refusal;
double last_refused_at = -kRecent;

}  // namespace

Retries::State& Retries::state() {
  thread_local State own;
  return own;
}

void note_shortage(const Context& context, std::size_t bytes, bool is_claimed) {
  // One try may note several: the pool notes an extent's, and then the whole request's.
  if (Retries::State& own = Retries::state(); own.is_retrying)
    own = {true, &context, bytes, false, own.has_asked, is_claimed || own.is_claimed};
}

void forget_shortage() { Retries::state().context = nullptr; }

void insist() { Retries::state().insists = true; }

// Once a neighbour's claim has ended, only the driver knows whether what is left is enough.
bool Retries::is_worth_retrying() {
  const State noted = own_;
  if (ask()) return true;
  if (!noted.is_claimed || is_kept_for_another(*noted.context, noted.bytes)) return false;
  if (asking_) asking_->claim.reset();
  return true;
}

bool Retries::ask() {
  const Context& context = *std::exchange(own_.context, nullptr);
  const bool is_claimed = std::exchange(own_.is_claimed, false);
  if (!asking_) {
    // The claim may be that of another worker of this service, which is no neighbour.
    const bool may_help = own_.insists || is_claimed || neighbours::has_neighbours(context);
    if (!may_help || !free_on_card(context.uuid)) return false;
    asking_ = std::make_unique<Asking>();
    asking_->deadline = seconds_now() + neighbours::patience();
  }
  own_.has_asked = true;
  std::optional<Claim>& claim = asking_->claim;
  std::size_t bytes = own_.bytes;
  // The size is not known, or has proved too small, so all that we know is that it is more than is free.
  if (claim || bytes == 0) {
    const std::size_t unseen = std::min(kMostUnseen, context.total / 4);
    const std::size_t free = free_on_card(context.uuid).value_or(kUnlimited);
    if (neighbours::is_claimed(context, unseen)) {
      bytes = unseen;
    } else if (free > bytes + unseen) {
      return false;
    } else {
      bytes = std::max(bytes, free + 2 * kMiB);
    }
  }
  if (!claim || asking_->gpu != context.index) claim.emplace(context, neighbours::Role::kAllocation);
  asking_->gpu = context.index;
  const Claim::Outcome outcome = seconds_now() > asking_->deadline
                                     ? Claim::kRefused
                                     : claim->await(bytes, asking_->deadline, own_.insists);
  if (outcome == Claim::kMoved) claim.reset();
  if (outcome == Claim::kMoved || outcome == Claim::kGranted) return true;
  asking_->refusal = claim->describe_holders();
  const std::lock_guard lock(registry_mutex());
  last_refusal = {outcome == Claim::kGaveWay, asking_->refusal};
  last_refused_at = seconds_now();
  return false;
}

void Retries::rethrow(const Error& error) const {
  if (!asking_ || asking_->refusal.empty()) throw;
  fail(error.status, error.device, error.what(), " ", asking_->refusal);
}

void Retries::tell_of_refusal() const {
  if (asking_ && !asking_->refusal.empty())
    post_notice("no_room", asking_->gpu, own_.bytes,
                join(device_name(asking_->gpu), " is full. ", asking_->refusal));
}

bool make_room(const Context& context, std::size_t bytes) {
  if (recent_refusal()) return false;
  const std::optional<std::size_t> before =
      neighbours::has_neighbours(context) ? free_on_card(context.uuid) : std::nullopt;
  if (!before) return false;
  // What the failed work had taken is free again by now, and it will take that again.
  if (bytes <= *before) bytes = *before <= 4 * bytes ? *before + bytes : 0;
  Retries retries;
  note_shortage(context, bytes);
  return retries.make_room();
}

void forget_refusal() {
  const std::lock_guard lock(registry_mutex());
  last_refused_at = -kRecent;
}

std::optional<Refusal> recent_refusal() {
  const std::lock_guard lock(registry_mutex());
  return seconds_now() < last_refused_at + kRecent ? std::optional(last_refusal) : std::nullopt;
}

}  // namespace oakum
