#include "pool/extents.hpp"

#include <utility>

#include "core/error.hpp"

namespace oakum {

std::size_t Extents::claim_idle(Claims& claims, std::size_t wanted, bool only_quiet,
                                const Lane* last_to_give) {
  std::vector<Lane*> lanes = supply_.lanes.all();
  std::ranges::stable_partition(lanes, [&](Lane* lane) { return lane != last_to_give; });
  std::size_t claimed = 0;
  std::vector<Block*> candidates;
  for (Lane* lane : lanes) {
    if (claimed >= wanted) break;
    const std::lock_guard lock(lane->lock);
    if (lane->is_frozen()) continue;
    lane->clear_shelves();
    candidates.clear();
    // Small free blocks go first, since they are the least likely to serve a request where they are.
    for (const Home home : {kLargeHeap, kSmallHeap}) {
      lane->heaps[home].bins.for_each_from(backend_.page, [&](Block* block) {
        if (!only_quiet || supply_.timeline.has_passed(block->stamp)) candidates.push_back(block);
      });
    }
    for (Block* block : candidates) {
      const std::uintptr_t end = block->end();
      for (auto extent = mapped_.lower_bound(block->address);
           claimed < wanted && extent != mapped_.end() && extent->first + extent->second.size <= end;
           ++extent) {
        block = claims.add(block, {extent->first, extent->second.size})->right;
        claimed += extent->second.size;
      }
    }
  }
  return claimed;
}

void Extents::unmap(Claims& claims) {
  for (Claims::Piece& piece : claims.pieces) {
    const auto extent = mapped_.find(piece.block->address);
    backend_.unmap({extent->first, extent->second.size});
    add_spare(extent->second);
    forget(piece);
  }
}

void Extents::forget(Claims::Piece& piece) {
  mapped_.erase(piece.block->address);
  piece.has_memory = false;
  Lane& lane = Lane::of(piece.block);
  const std::lock_guard lock(lane.lock);
  lane.backed -= piece.block->size;
}

void Extents::add_spare(Extent extent) {
  spares_.emplace(extent.size, extent.memory);
  spare_bytes_ += extent.size;
}

void Extents::release_spare(Spares::iterator spare) {
  const auto [size, memory] = *spare;
  backend_.release(memory, size);
  spares_.erase(spare);
  spare_bytes_ -= size;
  supply_.held -= size;
  supply_.released += size;
}

void Extents::release_spares(std::size_t longer_than) {
  while (spares_.upper_bound(longer_than) != spares_.end()) release_spare(spares_.upper_bound(longer_than));
}

std::optional<std::size_t> Extents::fill(Claims& site, Plan plan) {
  const std::size_t held_before = supply_.held;
  std::size_t asked_for = held_before;
  std::vector<Placed> placed;
  const auto place = [&](Range rest) {
    if (auto spare = spares_.upper_bound(rest.size); spare != spares_.begin()) {
      --spare;
      placed.push_back({{rest.address, spare->first}, spare->second, false, false});
      spare_bytes_ -= spare->first;
      spares_.erase(spare);
    } else {
      std::size_t size = std::min(rest.size, plan.largest_extent);
      // Any spares that are left are too long for the gap, so one is traded for shorter ones.
      while (supply_.held + size > held_before + plan.room && !spares_.empty())
        release_spare(spares_.begin());
      size = backend_.shorten(size);
      asked_for = supply_.held + size;
      const std::optional<Backend::Physical> memory = backend_.create(size);
      if (!memory) return false;
      supply_.held += size;
      placed.push_back({{rest.address, size}, *memory, true, false});
    }
    return placed.back().is_mapped = backend_.map(placed.back().range, placed.back().memory);
  };

  try {
    for (const auto [block, has_memory] : site.pieces) {
      for (std::uintptr_t at = block->address; !has_memory && at < block->end();
           at = placed.back().range.end()) {
        if (place({at, block->end() - at})) continue;
        undo(std::exchange(placed, {}), held_before);
        return asked_for;
      }
    }
  } catch (...) {
    undo(placed, held_before);
    throw;
  }

  for (const Placed& extent : placed) mapped_[extent.range.address] = {extent.range.size, extent.memory};
  for (auto& [block, has_memory] : site.pieces) {
    if (std::exchange(has_memory, true)) continue;
    const std::lock_guard lock(Lane::of(block).lock);
    Lane::of(block).backed += block->size;
  }
  return {};
}

void Extents::undo(const std::vector<Placed>& placed, std::size_t held_before) {
  // A dead context refuses these calls, and then nothing will use the addresses again.
  const auto quietly = [](auto call) {
    try {
      call();
    } catch (const Error&) {
    }
  };
  for (const Placed& extent : placed) {
    if (extent.is_mapped) quietly([&] { backend_.unmap(extent.range); });
    if (extent.is_new && supply_.held > held_before) {
      quietly([&] { backend_.release(extent.memory, extent.range.size); });
      supply_.held -= extent.range.size;
    } else {
      add_spare({extent.range.size, extent.memory});
    }
  }
}

void Extents::check(std::vector<Range> blocks) const {
  const auto joined = [](std::vector<Range>& parts) {
    std::ranges::sort(parts, {}, &Range::address);
    std::vector<std::pair<std::uintptr_t, std::uintptr_t>> runs;
    for (const Range& part : parts) {
      if (runs.empty() || runs.back().second != part.address) runs.emplace_back(part.address, 0);
      runs.back().second = part.end();
    }
    return runs;
  };
  std::vector<Range> extents = ranges();
  if (joined(blocks) != joined(extents)) {
    fail(OAKUM_DRIVER_ERROR, kNoParticularDevice,
         "The pool is corrupt: blocks and extents cover different addresses.");
  }
}

}  // namespace oakum
