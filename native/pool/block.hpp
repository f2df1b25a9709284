// The record of one range of memory. It lives on the host, since the host cannot touch a GPU's memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace oakum {

inline constexpr std::size_t kAlignment = 512;

// Small blocks have a heap of their own, so that a long-lived one cannot pin a large extent.
enum Home : std::uint8_t { kSmallHeap, kLargeHeap, kPlain };

// One cache line.
struct alignas(64) Block {
  enum State : std::uint8_t {
    kUnused,    // The record describes nothing.
    kLive,      // The caller has it.
    kFree,      // In its heap's bins, merged with its free neighbours.
    kShelved,   // In a list of blocks of exactly its size, not merged.
    kDeferred,  // Freed, but another stream may still be using it.
    kInGraph,   // Freed, but a graph may use it again.
    kClaimed,   // Taken out of circulation while pages are mapped or unmapped.
    kHole,      // Addresses with no memory behind them.
    kEdge,      // Marks an end of a reserved range, so that every block has two neighbours.
  };

  std::uintptr_t end() const { return address + size; }

  std::uintptr_t address;
  std::size_t size;
  Block *left, *right;  // Neighbours by address.
  Block *next, **link;  // In a list. `link` is whatever points at this block.
  union {
    std::uint64_t serial;  // While live. No two allocations of a lane share one.
    std::uint64_t stamp;   // Afterwards: when it was last freed.
  };
  std::uint32_t lane;  // Never changes, so it can be read before taking that lane's lock.
  State state;
  Home home;
  bool shared;    // Other streams may use it.
  bool recorded;  // A graph was told about it.
};
static_assert(sizeof(Block) == 64);

// A lane's records. They are never given back to the system, so a stale pointer is safe to examine.
class BlockRecords {
 public:
  explicit BlockRecords(std::uint32_t lane) : lane_(lane) {}

  // Makes sure that `take` can be called `count` times without throwing.
  void prepare(std::size_t count = 1) {
    if (available_ < count) [[unlikely]] {
      add_slab();
    }
  }

  Block* take() {
    prepare();
    --available_;
    if (Block* block = unused_) [[likely]] {
      unused_ = block->next;
      return block;
    }
    return first_use();
  }

  void give_back(Block* block) {
    block->state = Block::kUnused;
    block->next = unused_;
    unused_ = block;
    ++available_;
  }

  template <typename Visit>
  void for_each(Visit visit) {
    for (const Slab& slab : slabs_) {
      for (Block* block = slab.first; block != slab.untouched; ++block) visit(*block);
    }
  }

 private:
  struct Slab {
    Block *first, *untouched, *end;
  };

  void add_slab();
  Block* first_use();

  Block* unused_ = nullptr;
  std::size_t available_ = 0;
  std::vector<Slab> slabs_;
  const std::uint32_t lane_;
};

}  // namespace oakum
