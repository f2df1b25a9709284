#include "pool/paged_store.hpp"

#include <cmath>

namespace oakum {
namespace {

// Bounds what one surviving block can pin, however large the card.
constexpr std::size_t kLongestExtent = 20 * kMiB;

// The driver's time goes by the number of extents, and an extent with one live byte can go nowhere. The two
// costs balance at a size that grows with the square root of what the pool could hold: 6 MiB in 1.2 GiB. Near
// the ceiling bytes matter more than time, and a small pool has little to map anyway.
std::size_t largest_extent(std::size_t budget, std::size_t demand, bool tight, std::size_t page) {
  const double balanced = std::sqrt(static_cast<double>(budget) * (tight ? 4 : 32) * kKiB);
  return std::max(
      round_down(std::min({static_cast<std::size_t>(balanced), demand / 16, kLongestExtent}), page), page);
}

void claim_site(Claims& claims, const Heap::Site& site) {
  Block* block = site.first;
  for (std::uintptr_t at = site.range.address; at < site.range.end(); block = block->right) {
    block = claims.add(block, {at, std::min(block->end(), site.range.end()) - at});
    at = block->end();
  }
}

std::optional<oakum_block> serve(Lane& lane, std::size_t size) {
  Heap& heap = lane.heap_for(size);
  Block* block = heap.bins.search(size);
  return block ? std::optional(lane.hand_out(heap.take(block, size))) : std::nullopt;
}

}  // namespace

Outcome PagedStore::allocate(const Request& request, SlowPath& path) {
  Lane& lane = request.lane;
  std::size_t most_held = kUnlimited;  // Falls when the backend grants less than it called free.
  for (int round = 0; round < kMostRounds; ++round) {
    if (extents.is_parked()) return {Outcome::kLaneChanged};  // Our caller wakes it, and comes again.
    const bool has_deferred = supply_.collect_deferred();
    Step step = Step::kAgain;
    {
      Claims site;
      std::unique_lock lock(lane.lock);
      if (lane.key != request.key) return {Outcome::kLaneChanged};
      lane.clear_shelves();
      if (const auto block = serve(lane, request.size)) return {Outcome::kServed, *block};
      const auto best = lane.heap_for(request.size).best_site(request.size, supply_.backend.page);
      if (best) claim_site(site, *best);
      lock.unlock();
      if (!best) {
        if (add_addresses(lane, request.size)) continue;
        step = Step::kNoMemory;
      } else {
        step = map_site(request, site, best->missing, has_deferred, path, most_held);
      }
      if (step == Step::kMapped) {
        demand_ = std::max(demand_, supply_.lanes.usage().used + request.size);
        lock.lock();
        site.put_back_now();
        if (lane.key != request.key) return {Outcome::kLaneChanged};
        return {Outcome::kServed, *serve(lane, request.size)};
      }
    }
    if (!path.has_turn()) {
      path.take_turn();
    } else if (step == Step::kNoMemory) {
      break;
    }
    // Deferred blocks are the first thing worth waiting for, since they need no new pages.
    if (has_deferred && !path.wait(supply_.timeline.now()) && step == Step::kNoMemory) break;
  }
  return borrow(request, path);
}

PagedStore::Step PagedStore::map_site(const Request& request, Claims& site, std::size_t missing,
                                      bool has_deferred, SlowPath& path, std::size_t& most_held) {
  Room room = measure_room(request.size, most_held);
  {
    Claims idle;
    std::size_t found = 0;
    const auto lacking = [&](std::size_t growth) {
      return excess(missing, extents.spare_bytes() + found + growth);
    };
    if (lacking(room.freely)) {
      supply_.timeline.poll();
      found += extents.claim_idle(idle, lacking(room.freely), true, &request.lane);
    }
    // Under another thread's capture a wait may be long, so only a real shortage is worth it.
    while (lacking(room.above_reserve) && (lacking(room.at_all) || supply_.timeline.can_wait())) {
      const bool must_wait = lacking(room.at_all);
      found += extents.claim_idle(idle, lacking(room.above_reserve), false, &request.lane);
      const bool busy = !supply_.timeline.has_passed(idle.newest);
      if (!path.has_turn() &&
          (busy || lacking(room.at_all) || (has_deferred && lacking(room.above_reserve)))) {
        return Step::kAgain;
      }
      if (lacking(room.at_all))
        return has_deferred && supply_.timeline.can_wait() ? Step::kAgain : Step::kNoMemory;
      if (!busy) break;
      if (!path.wait(idle.newest)) return must_wait ? Step::kNoMemory : Step::kAgain;
      room = measure_room(request.size, most_held);  // Others may have grown meanwhile.
    }
    extents.unmap(idle);
  }
  if (room.tight) extents.release_spares(room.largest_extent);  // Long ones are traded for short ones.
  const std::size_t unavoidable = excess(missing, extents.spare_bytes());
  const std::optional<std::size_t> refused =
      extents.fill(site, {std::max(room.above_reserve, unavoidable), room.largest_extent});
  if (!refused) return Step::kMapped;
  // The driver keeps some of what it calls free. Each refusal lowers our sights, so this comes to an end.
  most_held = excess(std::min(*refused, most_held), supply_.backend.page);
  return Step::kAgain;
}

PagedStore::Room PagedStore::measure_room(std::size_t size, std::size_t most_held) {
  const std::size_t page = supply_.backend.page, held = supply_.held, free = supply_.backend.free_bytes();
  const std::size_t obtainable = free + supply_.backend.reclaimable(free);
  const std::size_t at_all = round_down(
      std::min({obtainable, supply_.backend.headroom(), excess(std::min(supply_.limit(), most_held), held)}),
      page);
  // By default 5% of what this pool could have, so that a card which others have filled does not make it
  // thrash.
  const auto& reserve = supply_.settings.reserve;
  const std::size_t kept = reserve ? reserve->of(supply_.backend.total) : (free + held) / 20;
  const std::size_t above_reserve = round_down(std::min(at_all, excess(free, kept)), page);
  const std::size_t demand = std::max(demand_, supply_.lanes.usage().used + size);
  const std::size_t comfortable = excess(demand + demand / 2 + 32 * page, held);
  // With no way to poll, nothing becomes quiet unless we wait for it.
  const std::size_t before_waiting =
      supply_.timeline.can_poll() ? above_reserve : std::min(above_reserve, comfortable);

  const std::size_t budget = held + at_all;
  const bool tight = demand > budget - budget / 7;
  return {std::min(above_reserve, comfortable), before_waiting, at_all,
          largest_extent(budget, demand, tight, page), tight};
}

bool PagedStore::add_addresses(Lane& lane, std::size_t size) {
  Backend& backend = supply_.backend;
  Heap& heap = lane.heap_for(size);
  // A long range lets any block grow into its neighbours. But there may be thousands of graphs, and the
  // process has only so many addresses.
  std::unique_lock lock(lane.lock);
  const std::size_t usual = &heap == &lane.heaps[kLargeHeap] ? 64 * kGiB : kGiB;
  const std::size_t plenty = std::min(2 * backend.total, lane.graph ? 256 * kMiB + 2 * lane.backed : usual);
  lock.unlock();
  for (const std::size_t wanted : {std::max(plenty, 2 * size), size}) {
    const std::size_t bytes = round_up(wanted, backend.page);
    if (const auto address = backend.reserve(bytes)) {
      lock.lock();
      heap.add_addresses({*address, bytes});
      return true;
    }
  }
  return false;
}

// The last resort: a gap between live blocks, in the other heap or another lane.
Outcome PagedStore::borrow(const Request& request, SlowPath& path) {
  if (std::lock_guard lock(request.lane.lock); request.lane.graph) return {Outcome::kNoMemory};
  for (Lane* lane : supply_.lanes.all()) {
    for (Heap& heap : lane->heaps) {
      Claims gap;
      std::unique_lock lock(lane->lock);
      Block* block = lane->is_frozen() ? nullptr : heap.bins.search(request.size);
      if (!block) continue;
      block = gap.add(block, {block->address, request.size});
      lock.unlock();
      if (!path.wait(gap.newest)) continue;
      lock.lock();
      gap.pieces.clear();
      const oakum_block served = lane->hand_out(block);
      block->shared = true;
      return {Outcome::kServed, served};
    }
  }
  return {Outcome::kNoMemory};
}

void PagedStore::release_idle(SlowPath& path) {
  if (extents.is_parked()) return;
  {
    Claims idle;
    extents.claim_idle(idle, kUnlimited, !supply_.timeline.can_wait(), nullptr);
    if (path.wait(idle.newest)) extents.unmap(idle);
  }
  extents.release_spares();
  demand_ = 0;
  for (Lane* lane : supply_.lanes.all()) {
    for (Heap& heap : lane->heaps) {
      std::unique_lock lock(lane->lock);
      const std::vector<Range> ranges = heap.remove_empty_ranges();
      lock.unlock();
      for (const Range& range : ranges) supply_.backend.unreserve(range);
    }
  }
}

}  // namespace oakum
