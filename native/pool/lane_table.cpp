#include "pool/lane_table.hpp"

#include <utility>

namespace oakum {
namespace {

// Nobody tells us when a stream is destroyed, so beyond this many, an idle stream gives up its lane.
constexpr std::ptrdiff_t kMostStreamLanes = 64;

bool serves_a_stream(const Lane* lane) { return lane->key < kQuietKey && !lane->graph; }

}  // namespace

LaneTable::LaneTable(Pool& pool, Timeline& timeline, std::size_t page)
    : legacy(Lane::create(pool, page / 2)), pool_(pool), timeline_(timeline), page_(page), lanes_{&legacy} {
  legacy.key = kLegacyKey;
}

Lane& LaneTable::lane_for(const StreamIdentity& stream) {
  if (stream.key == kLegacyKey) return legacy;
  const std::lock_guard lock(mutex_);
  if (const auto known = std::ranges::find(lanes_, stream.key, &Lane::key); known != lanes_.end())
    return **known;

  retire_finished(stream);
  Lane* lane = find_spare(stream.graph != nullptr);
  if (!lane) lane = lanes_.emplace_back(&Lane::create(pool_, page_ / 2));
  const std::lock_guard lane_lock(lane->lock);
  lane->key = stream.key;
  lane->handle = stream.handle;
  lane->graph = stream.graph;
  return *lane;
}

void LaneTable::retire(Lane& lane) {
  const std::lock_guard lock(lane.lock);
  lane.key = kNoKey;
  lane.handle = nullptr;
  lane.bound_at = lane.serial;
  lane.retired_at = timeline_.now();
  if (!std::exchange(lane.graph, nullptr)) return;
  // A program that allocates only inside captures gives us no moment for a fence, and should need none.
  lane.retired_at = 0;
  lane.records.for_each([&](const Block& block) {
    if (block.state == Block::kFree || block.state == Block::kShelved || block.state == Block::kClaimed) {
      lane.retired_at = std::max(lane.retired_at, block.stamp);
    }
  });
}

void LaneTable::retire_finished(const StreamIdentity& newcomer) {
  for (Lane* lane : lanes_) {
    // A known handle with a new id means that the old stream was destroyed.
    const bool replaced = newcomer.handle && lane->handle == newcomer.handle && !newcomer.graph &&
                          !is_per_thread(newcomer.handle);
    if (lane->graph ? !lane->is_frozen() : replaced) retire(*lane);
  }
  if (std::ranges::count_if(lanes_, serves_a_stream) < kMostStreamLanes) return;
  for (std::size_t steps = 0;; ++steps) {
    Lane* lane = lanes_[clock_hand_++ % lanes_.size()];
    if (!serves_a_stream(lane)) continue;
    std::unique_lock lock(lane->lock);
    const bool idle = std::exchange(lane->last_seen, lane->serial) == lane->serial;
    lock.unlock();
    if (idle || steps > 2 * lanes_.size()) return retire(*lane);
  }
}

Lane* LaneTable::find_spare(bool for_graph) {
  if (std::ranges::count(lanes_, kNoKey, &Lane::key) == 0) return nullptr;
  timeline_.poll();
  for (Lane* lane : lanes_) {
    if (lane->key != kNoKey || !timeline_.has_passed(lane->retired_at)) continue;
    const std::lock_guard lock(lane->lock);
    if (!for_graph || lane->backed <= 4 * page_) return lane;  // A graph pins all that its lane has.
  }
  return nullptr;
}

std::vector<Lane*> LaneTable::all() {
  const std::lock_guard lock(mutex_);
  return lanes_;
}

// One shared counter would have every thread fighting for a cache line. Instead the room below the peak is
// shared out as allowances, and the lanes are only added up when one of them outgrows its own.
LaneTable::Usage LaneTable::usage(Lane* wanting) {
  lock_everything();
  std::size_t used = 0;
  for (Lane* lane : lanes_) used += lane->used;
  peak_ = std::max(peak_, used);
  std::size_t room = peak_ - used;
  const std::size_t share = room / lanes_.size() * 3 / 4;
  for (Lane* lane : lanes_) {
    lane->allowance = lane->used + share;
    room -= share;
  }
  (wanting ? *wanting : legacy).allowance += room;
  const Usage usage{used, peak_};
  unlock_everything();
  return usage;
}

void LaneTable::lock_everything() {
  mutex_.lock();
  for (Lane* lane : lanes_) lane->lock.lock();
}

void LaneTable::unlock_everything() {
  for (Lane* lane : lanes_) lane->lock.unlock();
  mutex_.unlock();
}

}  // namespace oakum
