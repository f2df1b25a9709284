// A device's memory pool.
//
// The `try_` methods are the fast path: one lane's lock, no driver call, no waiting. When they decline, the
// methods without `try_` do the whole job, and may wait for the device.
#pragma once

#include <functional>

#include "pool/graph_holds.hpp"
#include "pool/paged_store.hpp"
#include "pool/plain_store.hpp"

namespace oakum {

class Pool {
 public:
  struct Figures {
    std::size_t used, cached, peak;
  };

  // A stream whose lane is known, so that the driver need not be asked.
  struct Route {
    Lane* lane = nullptr;
    StreamKey key = kNoKey;
  };

  // Knows what else there is on a GPU.
  struct Keeper {
    virtual ~Keeper() = default;
    virtual void wake() = 0;
    // A last resort, for a request that the pool has refused.
    virtual std::optional<oakum_block> rescue(std::size_t size, const StreamIdentity& stream) = 0;
    virtual std::size_t spill_budget() = 0;
  };

  // `gpu` is the one whose work may touch the memory, if any. `device` is where the memory is.
  Pool(int device, std::unique_ptr<Backend> backend, Gpu* gpu);

  bool try_allocate(oakum_block& result, std::size_t size, Route route) {
    if (size - 1 >= fast_below_.load(std::memory_order_relaxed) || alerted()) [[unlikely]] {
      return false;
    }
    Lane& lane = *route.lane;
    std::unique_lock lock(lane.lock);
    Block* block = lane.key == route.key ? lane.take(round_up(size, kAlignment)) : nullptr;
    if (!block) [[unlikely]] {
      return false;
    }
    result = lane.hand_out(block);
    if (lane.used > lane.allowance) [[unlikely]] {
      lock.unlock();
      lanes_.usage(&lane);
    }
    return true;
  }

  // Asks the driver who the stream is, unless it is the legacy one.
  bool try_allocate(oakum_block& result, std::size_t size, void* stream) {
    if (is_legacy(stream)) return try_allocate(result, size, Route{&lanes_.legacy, kLegacyKey});
    const Route route = recent_route(stream);
    return route.lane && try_allocate(result, size, route);
  }

  static bool try_free(const oakum_block& freed) {
    Block* block = static_cast<Block*>(freed.opaque);
    Lane& lane = Lane::of(block);
    if (lane.pool.alerted()) [[unlikely]] {
      return false;
    }
    const std::lock_guard lock(lane.lock);
    if (!is_live(freed) || !lane.is_own(block)) [[unlikely]] {
      return false;
    }
    lane.used -= block->size;
    block->stamp = lane.pool.timeline_.now();
    lane.put(block);
    return true;
  }

  // A size of 0 gives a null block, which needs no freeing.
  oakum_block allocate(std::size_t size, void* stream);
  // Needs a Context::Scope, as do the streams' identities.
  oakum_block allocate_for(std::size_t size, const StreamIdentity& stream);
  // The same, but it neither asks its keeper for help nor throws for lack of memory.
  std::optional<oakum_block> allocate_if_possible(std::size_t size, const StreamIdentity& stream);
  // For a block of kQuietKey, when all work on the GPU has finished.
  static void free_quiet(const oakum_block& freed);
  Route quiet_route() { return {&lanes_.lane_for({kQuietKey, nullptr, nullptr}), kQuietKey}; }
  // Throws only for a block that is not live.
  static void free(const oakum_block& freed);
  // No lane for a stream that is being captured.
  Route route_to(void* stream);

  // The block is also used on `stream`.
  static void record_stream(const oakum_block& live, void* stream);
  // The block may be used on any stream. Returns whether, so far, it was only for the legacy one.
  static bool share(const oakum_block& live);
  // Throws unless the block's memory is there. Returns whether it is only for the legacy stream.
  static bool check_usable(const oakum_block& live);

  // Returns the bytes released. During a graph capture, only those that need no waiting.
  std::size_t empty_cache();
  // Throws if it could not work with them.
  void check_settings(const Settings& settings) const;
  // Returns whether the cache should now be emptied.
  bool adopt(const Settings& settings);
  bool context_changed_since(std::uint64_t generation);
  Figures figures();
  std::size_t limit();
  std::size_t free_bytes();
  std::size_t total_bytes() const { return backend_->total; }
  // Throws if an invariant is broken.
  void check();

  // Gives back the memory behind every paged block, once `save` has copied it.
  void park(const std::function<void(const std::vector<Range>&)>& save);
  // False, and still parked, if there is no room.
  bool unpark(const std::function<void(const std::vector<Range>&)>& restore);
  // Lets another GPU's kernels use this pool's pages.
  void add_peer(int peer);
  std::size_t held() const { return supply_.held; }

  // Around fork, for a pool that the child may use.
  void lock_everything();
  void unlock_everything(bool in_child);

  const int device;
  Gpu* const gpu;
  Keeper* keeper = nullptr;

 private:
  class Session;

  static bool is_live(const oakum_block& candidate) {
    const Block* block = static_cast<const Block*>(candidate.opaque);
    return block->state == Block::kLive && block->serial == candidate.serial;
  }

  bool alerted() const { return alerts_.load(std::memory_order_relaxed) != 0; }
  bool is_pinned() const { return gpu && device == OAKUM_CPU; }

  Route recent_route(void* stream);
  StreamIdentity identify(void* stream);
  void wake_if_asleep();
  oakum_block allocate_once(std::size_t size, void* stream);
  Outcome allocate_in(Lane& lane, StreamKey key, std::size_t size);
  void release_idle(SlowPath& path);
  void tidy();
  void choose_path();
  [[noreturn]] void fail_for_memory(std::size_t size);

  // Read by every thread at every call, and seldom written.
  std::atomic<std::size_t> fast_below_{0};
  std::atomic<unsigned> no_alerts_{0};
  const std::atomic<unsigned>& alerts_;
  Timeline& timeline_;
  const std::unique_ptr<Backend> backend_;
  LaneTable lanes_;

  alignas(128) Supply supply_;
  PagedStore paged_{supply_};
  PlainStore plain_{supply_};
  GraphHolds graph_holds_;
  std::atomic<PoolKind> kind_;
  std::uint64_t generation_ = 0;
};

}  // namespace oakum
