// The blocks of one stream. Its work runs in order, so a freed block is ready for it at once.
//
// Lanes share nothing, so threads with their own streams never meet. Hold `lock` for every member.
#pragma once

#include <unordered_map>

#include "core/arithmetic.hpp"
#include "core/spin_lock.hpp"
#include "driver/timeline.hpp"
#include "oakum.h"
#include "pool/heap.hpp"

namespace oakum {

class Pool;

class alignas(128) Lane {
 public:
  // Up to here a freed block goes on a shelf for its exact size, which touches no neighbour's record.
  static constexpr std::size_t kLargestShelved = 32 * kKiB;

  // Lanes are never deleted.
  static Lane& create(Pool& pool, std::size_t large_from);
  static Lane& of(const Block* block) { return *all_[block->lane]; }

  // For the paged pool. `size` is aligned.
  Block* take(std::size_t size) {
    if (size <= kLargestShelved) {
      if (Block* block = shelves_[size / kAlignment]) {
        shelves_[size / kAlignment] = block->next;
        return block;
      }
    }
    Heap& heap = heap_for(size);
    Block* block = heap.bins.find(size);
    return block ? heap.take(block, size) : nullptr;
  }

  oakum_block hand_out(Block* block) {
    block->state = Block::kLive;
    block->shared = block->recorded = false;
    block->serial = ++serial;
    used += block->size;
    return {reinterpret_cast<void*>(block->address), block, serial};
  }

  // Whether only this lane's present stream can have work queued on the live block.
  bool is_own(const Block* block) const { return !block->shared && block->serial > bound_at; }

  // Makes a block ready for this lane's stream.
  void put(Block* block) {
    if (block->home == kPlain) [[unlikely]] {
      put_plain(block);
    } else if (block->size <= kLargestShelved) {
      push(shelves_[block->size / kAlignment], block, Block::kShelved);
    } else {
      heaps[block->home].put(block);
    }
  }

  Heap& heap_for(std::size_t size) { return heaps[size >= large_from_]; }
  // Merges the shelved blocks back into their heaps.
  void clear_shelves();

  // Keeps a block aside until its stamp has passed. Stamps must not decrease from call to call.
  void defer(Block* block);
  void collect_deferred(const Timeline& timeline);
  bool has_deferred() const { return first_deferred_ != nullptr; }

  // Whether a graph may write anywhere in this lane, live or not.
  bool is_frozen() const { return graph && !*graph; }

  // Throws if an invariant is broken. Returns the bytes that have memory behind them.
  std::size_t check(std::vector<Range>& mapped);

  SpinLock lock;
  StreamKey key = kNoKey;
  std::uint64_t serial = 0;
  std::uint64_t bound_at = 0;  // The serial when `key` last changed.
  std::size_t used = 0;
  std::size_t allowance = 0;  // How far `used` can rise with no chance of a new peak for the pool.
  Pool& pool;

  BlockRecords records;
  Heap heaps[2];
  std::unordered_map<std::size_t, Block*>
      size_classes;  // Shelves for the pools that neither split nor merge.

  cu::Stream handle = nullptr;
  GraphGone graph;
  std::uint64_t captures_seen = 0, serial_at_capture = 0;  // Tells the blocks that are older than a capture.
  std::size_t backed = 0;                                  // Bytes of memory, live or not.
  Stamp retired_at = 0;                                    // When its last stream left it.
  std::uint64_t last_seen = 0;  // The serial when lanes were last searched for an idle one.

 private:
  static constexpr std::uint32_t kMostLanes = 1 << 16;

  Lane(Pool& pool, std::uint32_t number, std::size_t large_from);
  void put_plain(Block* block);

  static void push(Block*& shelf, Block* block, Block::State state) {
    block->state = state;
    block->next = shelf;
    shelf = block;
  }

  static Lane* all_[kMostLanes];

  const std::size_t large_from_;
  Block* shelves_[kLargestShelved / kAlignment + 1] = {};
  Block *first_deferred_ = nullptr, *last_deferred_ = nullptr;
};

}  // namespace oakum
