#include "pool/plain_store.hpp"

#include <utility>

#include "core/on_exit.hpp"

namespace oakum {
namespace {

Block* pop(Lane& lane, std::size_t size) {
  const auto shelf = lane.size_classes.find(size);
  Block* block = shelf == lane.size_classes.end() ? nullptr : shelf->second;
  if (block) shelf->second = block->next;
  return block;
}

}  // namespace

std::size_t size_class(PoolKind kind, const Settings& settings, std::size_t size) {
  if (kind == PoolKind::kNaive) {
    size = round_up(size, settings.page_size);
    return size > settings.large_round_size ? round_up(size, settings.large_round_size) : size;
  }
  if (kind == PoolKind::kRound) {
    const std::size_t cutoff = std::size_t{1} << settings.round_cutoff;
    return size > cutoff ? round_up(size, cutoff) : std::bit_ceil(std::max(size, settings.page_size));
  }
  return round_up(size, kAlignment);
}

Outcome PlainStore::allocate(const Request& request, SlowPath& path) {
  const auto reuse = [&]() -> std::optional<Outcome> {
    const std::lock_guard lock(request.lane.lock);
    if (request.lane.key != request.key) return Outcome{Outcome::kLaneChanged};
    Block* block = pop(request.lane, request.size);
    return block ? std::optional<Outcome>({Outcome::kServed, request.lane.hand_out(block)}) : std::nullopt;
  };
  if (const auto outcome = reuse()) return *outcome;

  Backend& backend = supply_.backend;
  const std::size_t reserve = supply_.settings.reserve.value_or(Amount{0, 5}).of(backend.total);
  bool emptied = false;
  for (int round = 0; round < kMostRounds; ++round) {
    const bool has_deferred = supply_.collect_deferred();
    if (const auto outcome = reuse()) return *outcome;
    if (const auto address = take_from_another_lane(request)) return adopt(request, *address);

    const auto [used, peak] = supply_.lanes.usage();
    // With no way to poll, deferred blocks would pile up for as long as there is memory.
    const bool piling_up =
        has_deferred && !supply_.timeline.can_poll() && supply_.held > 2 * peak + 64 * kMiB;
    const bool tight = supply_.held > used && (piling_up || backend.free_bytes() < reserve + request.size);
    if (supply_.held + request.size <= supply_.limit() &&
        (emptied || !tight || !supply_.timeline.can_wait())) {
      if (const auto address = backend.allocate(request.size)) {
        supply_.held += request.size;
        ++blocks_;
        return adopt(request, *address);
      }
    }
    path.take_turn();
    const std::size_t held = supply_.held;
    // Another thread's capture may soon end, and until then nothing can be freed.
    if (emptied && held > used && !supply_.timeline.can_wait() && !path.wait(supply_.timeline.now())) break;
    release_idle(path);
    if (emptied && supply_.held == held) break;
    emptied = true;
  }
  return {Outcome::kNoMemory};
}

std::optional<std::uintptr_t> PlainStore::take_from_another_lane(const Request& request) {
  bool polled = false;
  for (Lane* lane : supply_.lanes.all()) {
    std::unique_lock lock(lane->lock);
    if (!lane->size_classes.contains(request.size)) continue;
    if (lane->size_classes[request.size] && !std::exchange(polled, true)) {
      lock.unlock();
      supply_.timeline.poll();
      lock.lock();
    }
    if (lane->is_frozen()) continue;
    for (Block** link = &lane->size_classes[request.size]; *link; link = &(*link)->next) {
      Block* block = *link;
      if (!supply_.timeline.has_passed(block->stamp)) continue;
      *link = block->next;
      lane->backed -= block->size;
      lane->records.give_back(block);
      return block->address;
    }
  }
  return {};
}

Outcome PlainStore::adopt(const Request& request, std::uintptr_t address) {
  Lane& lane = request.lane;
  const std::lock_guard lock(lane.lock);
  Block* block = lane.records.take();
  block->address = address;
  block->size = request.size;
  block->home = kPlain;
  block->stamp = 0;
  lane.backed += request.size;
  if (lane.key == request.key) return {Outcome::kServed, lane.hand_out(block)};
  lane.put(block);
  return {Outcome::kLaneChanged};
}

void PlainStore::release_idle(SlowPath& path) {
  // The driver's free waits for the device, and so cannot be used during a capture either.
  if (empty() || !supply_.timeline.can_wait()) return;
  if (supply_.collect_deferred() && path.wait(supply_.timeline.now())) supply_.collect_deferred();

  std::vector<Block*> idle;
  const OnExit shelve_the_rest([&] {
    for (Block* block : idle) {
      const std::lock_guard lock(Lane::of(block).lock);
      Lane::of(block).put(block);
    }
  });
  Stamp newest = 0;
  for (Lane* lane : supply_.lanes.all()) {
    const std::lock_guard lock(lane->lock);
    if (lane->is_frozen()) continue;
    for (const auto& [size, shelf] : lane->size_classes) {
      for (Block* block = shelf; block; block = block->next) {
        idle.push_back(block);
        block->state = Block::kClaimed;
        newest = std::max(newest, block->stamp);
      }
    }
    lane->size_classes.clear();
  }
  if (!path.wait(newest)) return;

  for (; !idle.empty(); idle.pop_back()) {
    Block* block = idle.back();
    if (block->size != 0) {
      path.unlocked([&, range = Range{block->address, block->size}] { supply_.backend.free(range); });
    }
    const std::lock_guard lock(Lane::of(block).lock);
    blocks_ -= block->size != 0;
    supply_.held -= block->size;
    supply_.released += block->size;
    Lane::of(block).backed -= block->size;
    Lane::of(block).records.give_back(block);
  }
}

void PlainStore::forget_everything() {
  if (empty()) return;
  for (Lane* lane : supply_.lanes.all()) {
    const std::lock_guard lock(lane->lock);
    lane->size_classes.clear();
    lane->records.for_each([&](Block& block) {
      if (block.state == Block::kUnused || block.home != kPlain) return;
      supply_.held -= block.size;
      supply_.backend.forget(block.size);
      lane->backed -= block.size;
      lane->used -= block.state == Block::kLive ? block.size : 0;
      block.size = 0;
      if (block.state == Block::kShelved) lane->records.give_back(&block);
    });
  }
  blocks_ = 0;
}

}  // namespace oakum
