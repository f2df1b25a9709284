#include "pool/pool.hpp"

#include <utility>

#include "core/error.hpp"
#include "neighbours/shortage.hpp"

namespace oakum {
namespace {

Timeline& timeline_of(Gpu* gpu) {
  static auto* host = new Timeline;
  return gpu ? gpu->timeline : *host;
}

// Lanes are never deleted and keys never reused, so a stale entry is only a miss.
struct RecentRoute {
  const Pool* pool;
  Pool::Route route;
};
thread_local RecentRoute recent_routes[16];

RecentRoute& recent_slot(StreamKey key) { return recent_routes[key % std::size(recent_routes)]; }

[[noreturn]] void refuse_freed_block() { refuse("This block has already been freed."); }

}  // namespace

// The GPU's context, if there is a GPU.
class Pool::Session {
 public:
  explicit Session(Pool& pool) {
    if (pool.gpu) scope_.emplace(pool.gpu->context);
  }

 private:
  std::optional<Context::Scope> scope_;
};

Pool::Pool(int device_, std::unique_ptr<Backend> backend, Gpu* gpu_)
    : device(device_),
      gpu(gpu_),
      alerts_(gpu ? gpu->context.alerts : no_alerts_),
      timeline_(timeline_of(gpu)),
      backend_(std::move(backend)),
      lanes_(*this, timeline_, backend_->page),
      supply_{*backend_, timeline_, lanes_} {}

void Pool::check_settings(const Settings& settings) const {
  if (backend_->has_pages) return;
  if (settings.pool == PoolKind::kPaged) {
    refuse("pool cannot be \"paged\" on ", device_name(device),
           ", which has no virtual memory management. Use \"naive\" or \"round\".");
  }
  if (settings.spill && settings.spill->of(backend_->total) > 0) {
    refuse("spill must be 0 on ", device_name(device), ", which has no virtual memory management.");
  }
}

bool Pool::adopt(const Settings& settings) {
  const std::lock_guard lock(supply_.mutex);
  supply_.settings = settings;
  const PoolKind kind = settings.pool.value_or(backend_->has_pages ? PoolKind::kPaged : PoolKind::kNaive);
  const bool changed_kind = kind_.exchange(kind) != kind;
  choose_path();
  return changed_kind || supply_.held > supply_.limit();
}

// Above a lowered limit even cached blocks must not be handed out, so every request goes the slow way.
void Pool::choose_path() {
  const bool fast = kind_ == PoolKind::kPaged && supply_.held <= supply_.limit();
  const std::size_t below = fast ? backend_->total : 0;
  if (fast_below_ != below) fast_below_ = below;
}

Pool::Route Pool::recent_route(void* stream) {
  if (!gpu || alerted()) return {};
  const DriverVisit visit(device);
  const cu::Api& api = gpu->context.api;
  int status = cu::kCaptureStatusNone;
  cu::Api::Id id = 0;
  if (api.StreamIsCapturing(static_cast<cu::Stream>(stream), &status) != cu::kSuccess ||
      status != cu::kCaptureStatusNone ||
      api.StreamGetId(static_cast<cu::Stream>(stream), &id) != cu::kSuccess) {
    return {};
  }
  const RecentRoute& recent = recent_slot(id);
  return recent.pool == this && recent.route.key == id ? recent.route : Route{};
}

StreamIdentity Pool::identify(void* stream) {
  if (gpu) return gpu->captures.identify(static_cast<cu::Stream>(stream));
  if (!is_legacy(stream)) refuse("Memory on the CPU has no streams, unless it is pinned.");
  return {};
}

Pool::Route Pool::route_to(void* stream) {
  const Session session(*this);
  const StreamIdentity identity = identify(stream);
  // The per-thread handle means another stream in each thread, so it is looked up every time.
  return identity.graph || is_per_thread(stream) ? Route{} : Route{&lanes_.lane_for(identity), identity.key};
}

oakum_block Pool::allocate(std::size_t size, void* stream) {
  return with_room_made([&] { return allocate_once(size, stream); });
}

oakum_block Pool::allocate_once(std::size_t size, void* stream) {
  const Session session(*this);
  const StreamIdentity identity = identify(stream);
  if (size == 0) return {};
  if (!is_pinned()) return allocate_for(size, identity);
  // Any stream may copy to or from pinned memory, and so may the host. It has one lane, and is always shared.
  const oakum_block block = allocate_for(size, {});
  if (identity.graph) record_stream(block, stream);
  return block;
}

oakum_block Pool::allocate_for(std::size_t size, const StreamIdentity& stream) {
  std::optional<oakum_block> block = allocate_if_possible(size, stream);
  if (!block && keeper) block = keeper->rescue(size, stream);
  if (!block) fail_for_memory(size);
  return *block;
}

std::optional<oakum_block> Pool::allocate_if_possible(std::size_t size, const StreamIdentity& stream) {
  if (size > backend_->total) return {};
  if (gpu && alerted()) gpu->captures.in_progress();  // Clears the alert once a capture has ended.
  for (;;) {
    wake_if_asleep();
    Lane& lane = lanes_.lane_for(stream);
    if (gpu && alerted()) {
      const std::lock_guard lock(lane.lock);
      const std::uint64_t captures = gpu->captures.count();
      if (std::exchange(lane.captures_seen, captures) != captures) lane.serial_at_capture = lane.serial;
    }
    if (!stream.graph) recent_slot(stream.key) = {this, {&lane, stream.key}};
    const Outcome outcome = allocate_in(lane, stream.key, size);
    if (outcome.verdict == Outcome::kServed) return outcome.block;
    if (outcome.verdict == Outcome::kNoMemory) return {};
  }
}

void Pool::wake_if_asleep() {
  if (keeper && (alerts_ & Context::kAsleep)) keeper->wake();
}

Outcome Pool::allocate_in(Lane& lane, StreamKey key, std::size_t size) {
  SlowPath path(supply_);
  const OnExit reconsider([&] { choose_path(); });
  tidy();
  const PoolKind kind = kind_;
  const bool paged = kind == PoolKind::kPaged;
  const Request request{lane, key, size_class(kind, supply_.settings, size)};
  if (supply_.held > supply_.limit()) release_idle(path);
  // A doomed request should not cost everybody their cache.
  if (supply_.held + request.size > supply_.limit() && lanes_.usage().used + request.size > supply_.limit()) {
    return {Outcome::kNoMemory};
  }

  const auto attempt = [&] {
    return paged ? paged_.allocate(request, path) : plain_.allocate(request, path);
  };
  Outcome outcome = attempt();
  if (outcome.verdict == Outcome::kNoMemory && !(paged ? plain_.empty() : paged_.extents.empty())) {
    release_idle(path);  // What an earlier kind of pool has left.
    outcome = attempt();
  }
  if (outcome.verdict == Outcome::kServed) {
    Block* block = static_cast<Block*>(outcome.block.opaque);
    Lane& owner = Lane::of(block);
    std::unique_lock lock(owner.lock);
    block->shared |= is_pinned() || kind == PoolKind::kNone;
    const bool above_allowance = owner.used > owner.allowance;
    lock.unlock();
    if (above_allowance) lanes_.usage(&owner);
  }
  return outcome;
}

void Pool::tidy() {
  if (!gpu) return;
  const std::uint64_t generation = gpu->context.generation();
  if (std::exchange(generation_, generation) != generation) plain_.forget_everything();
  graph_holds_.collect(timeline_);
}

void Pool::free_quiet(const oakum_block& freed) {
  Block* block = static_cast<Block*>(freed.opaque);
  Lane& lane = Lane::of(block);
  std::unique_lock lock(lane.lock);
  if (is_live(freed) && lane.is_own(block)) {
    lane.used -= block->size;
    block->stamp = 0;
    return lane.put(block);
  }
  lock.unlock();
  free(freed);
}

void Pool::free(const oakum_block& freed) {
  Block* block = static_cast<Block*>(freed.opaque);
  Lane& lane = Lane::of(block);
  Pool& pool = lane.pool;
  if (pool.alerts_ & Context::kForked) return;  // It is the parent's, and so may be the lane's lock.

  // A free cannot fail. With a dead context or a closed driver, nothing will use the memory again anyway.
  const auto with_driver = [&](auto step) {
    try {
      const Session session(pool);
      step();
    } catch (const Error&) {
    }
  };
  std::vector<GraphGone> graphs;
  bool only_in_its_graph = false;
  std::unique_lock lock(lane.lock);
  if (!is_live(freed)) refuse_freed_block();
  if (pool.alerts_ & Context::kCapturing) {
    const cu::Stream stream = lane.handle;
    const bool is_older =
        lane.captures_seen != pool.gpu->captures.count() || freed.serial <= lane.serial_at_capture;
    const GraphGone own_graph = lane.graph;  // Which already holds the whole lane.
    lock.unlock();
    with_driver([&] { graphs = pool.gpu->captures.graphs_using(stream, is_older); });
    only_in_its_graph = std::erase(graphs, own_graph) > 0;
    for (const GraphGone& graph : graphs) pool.graph_holds_.add(block, graph);
    lock.lock();
    if (!is_live(freed)) refuse_freed_block();
  }

  const bool is_own = lane.is_own(block) || !pool.gpu;
  const bool uncached = block->home == kPlain && pool.kind_ == PoolKind::kNone;
  lane.used -= block->size;
  // Made and freed within one capture, it has no work but the graph's, and needs no fence once that is gone.
  block->stamp = only_in_its_graph && is_own ? 0 : pool.timeline_.now();
  if (block->recorded || !graphs.empty()) {
    block->state = Block::kInGraph;
  } else if (is_own) {
    lane.put(block);
  } else {
    lane.defer(block);
  }
  lock.unlock();
  if (uncached) with_driver([&] { pool.empty_cache(); });
}

void Pool::record_stream(const oakum_block& live, void* stream) {
  check_usable(live);
  Block* block = static_cast<Block*>(live.opaque);
  Lane& lane = Lane::of(block);
  const Session session(lane.pool);
  const StreamIdentity identity = lane.pool.identify(stream);
  if (identity.graph) lane.pool.graph_holds_.add(block, identity.graph);
  const std::lock_guard lock(lane.lock);
  if (!is_live(live)) refuse_freed_block();
  block->recorded |= identity.graph != nullptr;
  block->shared |= block->recorded || identity.key != lane.key;
}

bool Pool::check_usable(const oakum_block& live) {
  Block* block = static_cast<Block*>(live.opaque);
  Lane& lane = Lane::of(block);
  Pool& pool = lane.pool;
  const Session session(pool);
  pool.wake_if_asleep();
  const std::lock_guard supply_lock(pool.supply_.mutex);
  pool.tidy();
  const std::lock_guard lock(lane.lock);
  if (!is_live(live)) refuse_freed_block();
  if (block->size == 0) {
    fail(OAKUM_CONTEXT_LOST, pool.gpu->context.index, "This memory was lost when another library reset ",
         device_name(pool.gpu->context.index), ". Allocate it again.");
  }
  return lane.key == kLegacyKey && !block->shared;
}

bool Pool::share(const oakum_block& live) {
  const bool only_legacy = check_usable(live);
  Block* block = static_cast<Block*>(live.opaque);
  const std::lock_guard lock(Lane::of(block).lock);
  block->shared |= Lane::of(block).pool.gpu != nullptr;
  return only_legacy;
}

void Pool::release_idle(SlowPath& path) {
  path.take_turn();
  if (supply_.collect_deferred() && timeline_.can_wait() && path.wait(timeline_.now()))
    supply_.collect_deferred();
  paged_.release_idle(path);
  plain_.release_idle(path);
}

std::size_t Pool::empty_cache() {
  if (supply_.held == 0) return 0;
  const Session session(*this);
  SlowPath path(supply_);
  const OnExit reconsider([&] { choose_path(); });
  tidy();
  path.take_turn();
  const std::size_t before = supply_.released;
  release_idle(path);
  return supply_.released - before;
}

void Pool::add_peer(int peer) {
  std::optional<Context::Scope> scope;
  std::unique_lock lock(supply_.mutex);
  if (!backend_->add_peer(peer) || paged_.extents.empty() || paged_.extents.is_parked()) return;
  scope.emplace(gpu->context);  // Only now, since it would make a context for a pool that has had none.
  for (const Range& range : paged_.extents.ranges()) backend_->open_to_peers(range);
}

Pool::Figures Pool::figures() {
  const auto [used, peak] = lanes_.usage();
  return {used, excess(supply_.held, used), peak};
}

bool Pool::context_changed_since(std::uint64_t generation) {
  const Session session(*this);
  return gpu && gpu->context.generation() != generation;
}

std::size_t Pool::limit() {
  const std::lock_guard lock(supply_.mutex);
  return supply_.limit();
}

std::size_t Pool::free_bytes() {
  const Session session(*this);
  return backend_->free_bytes();
}

void Pool::check() {
  SlowPath path(supply_);
  path.take_turn();
  std::vector<Range> mapped;
  std::size_t backed = paged_.extents.spare_bytes();
  for (Lane* lane : lanes_.all()) {
    const std::lock_guard lock(lane->lock);
    backed += lane->check(mapped);
  }
  paged_.extents.check(std::move(mapped));
  if (backed != supply_.held)
    fail(OAKUM_DRIVER_ERROR, device, "The pool is corrupt: it has lost track of memory.");
}

void Pool::lock_everything() {
  std::unique_lock lock(supply_.mutex);
  supply_.turn_free.wait(lock, [&] { return !supply_.turn_taken; });
  lock.release();
  lanes_.lock_everything();
}

void Pool::unlock_everything(bool in_child) {
  // Its waiters do not exist in the child. In the parent, we may have taken the signal that one of them
  // needed.
  if (in_child) new (&supply_.turn_free) std::condition_variable;
  supply_.turn_free.notify_one();
  lanes_.unlock_everything();
  supply_.mutex.unlock();
}

}  // namespace oakum
