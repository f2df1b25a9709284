// Splits and merges blocks over reserved addresses, only some of which have memory. Knows no driver.
#pragma once

#include <optional>
#include <set>

#include "pool/bins.hpp"

namespace oakum {

struct Range {
  std::uintptr_t address;
  std::size_t size;

  std::uintptr_t end() const { return address + size; }
};

class Heap {
 public:
  // Adjacent free blocks and holes that would hold a new block, once `missing` bytes are mapped.
  struct Site {
    Block* first;
    Range range;
    std::size_t missing;
  };

  Heap(BlockRecords& records, Home home) : records_(records), home_(home) {}

  // Takes `size` bytes from the front of a free block.
  Block* take(Block* block, std::size_t size) {
    records_.prepare();
    bins.remove(block);
    if (block->size != size) bins.insert(split(block, size));
    return block;
  }

  // Returns the block that it has become part of.
  Block* put(Block* block) {
    if (Block* left = block->left; left->state == Block::kFree) {
      bins.remove(left);
      block = merge(left, block);
    }
    if (Block* right = block->right; right->state == Block::kFree) {
      bins.remove(right);
      merge(block, right);
    }
    block->state = Block::kFree;
    bins.insert(block);
    return block;
  }

  void add_addresses(Range range);
  // Gives up the reserved ranges that are all hole.
  std::vector<Range> remove_empty_ranges();

  // Where a block would need the fewest new pages.
  std::optional<Site> best_site(std::size_t size, std::size_t page) const;
  // Takes part of a free block, or of a hole, out of circulation.
  Block* claim(Block* block, Range part);
  void put_hole(Block* block);

  bool knows_hole(Block* block) const { return holes_.contains(block); }

  Bins bins;

 private:
  struct ByAddress {
    bool operator()(const Block* a, const Block* b) const { return a->address < b->address; }
  };

  // Returns what follows the first `size` bytes.
  Block* split(Block* block, std::size_t size) {
    Block* rest = records_.take();
    rest->address = block->address + size;
    rest->size = block->size - size;
    rest->left = block;
    rest->right = block->right;
    rest->stamp = block->stamp;
    rest->state = block->state;
    rest->home = home_;
    block->right->left = rest;
    block->right = rest;
    block->size = size;
    return rest;
  }

  Block* merge(Block* left, Block* right) {
    left->size += right->size;
    left->stamp = std::max(left->stamp, right->stamp);
    left->right = right->right;
    left->right->left = left;
    records_.give_back(right);
    return left;
  }

  BlockRecords& records_;
  const Home home_;
  std::set<Block*, ByAddress> holes_;
};

}  // namespace oakum
