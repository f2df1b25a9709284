#include "pool/lane.hpp"

#include <utility>

#include "core/error.hpp"

namespace oakum {

Lane* Lane::all_[kMostLanes];

Lane::Lane(Pool& pool_, std::uint32_t number, std::size_t large_from)
    : pool(pool_),
      records(number),
      heaps{{records, kSmallHeap}, {records, kLargeHeap}},
      large_from_(large_from) {}

Lane& Lane::create(Pool& pool, std::size_t large_from) {
  static std::atomic<std::uint64_t> count{0};
  const std::uint64_t number = count++;
  if (number >= kMostLanes) {
    fail(OAKUM_UNAVAILABLE, kNoParticularDevice, "Oakum can serve at most ", kMostLanes,
         " busy streams and live graphs at once.");
  }
  return *(all_[number] = new Lane(pool, static_cast<std::uint32_t>(number), large_from));
}

void Lane::put_plain(Block* block) {
  if (block->size == 0) return records.give_back(block);  // Its memory went with an old context.
  push(size_classes[block->size], block, Block::kShelved);
}

void Lane::clear_shelves() {
  for (Block*& shelf : shelves_) {
    while (Block* block = shelf) {
      shelf = block->next;
      heaps[block->home].put(block);
    }
  }
}

void Lane::defer(Block* block) {
  block->state = Block::kDeferred;
  block->next = nullptr;
  (first_deferred_ ? last_deferred_->next : first_deferred_) = block;
  last_deferred_ = block;
}

void Lane::collect_deferred(const Timeline& timeline) {
  while (first_deferred_ && timeline.has_passed(first_deferred_->stamp)) {
    put(std::exchange(first_deferred_, first_deferred_->next));
  }
}

std::size_t Lane::check(std::vector<Range>& mapped) {
  const auto require = [](bool holds, const char* what) {
    if (!holds) fail(OAKUM_DRIVER_ERROR, kNoParticularDevice, "The pool is corrupt: ", what, ".");
  };
  std::size_t live = 0, with_memory = 0, in_state[Block::kEdge + 1] = {};
  records.for_each([&](Block& block) {
    ++in_state[block.state];
    if (block.state == Block::kUnused || block.state == Block::kEdge) return;
    require(&of(&block) == this, "a block is in the wrong lane");
    live += block.state == Block::kLive ? block.size : 0;
    with_memory += block.state == Block::kHole ? 0 : block.size;
    if (block.home == kPlain) return;
    require(block.size > 0 && (block.address | block.size) % kAlignment == 0,
            "a block is empty or unaligned");
    require(block.left->right == &block && block.right->left == &block, "neighbours disagree");
    require(block.left->end() == block.address && block.end() == block.right->address, "a gap or an overlap");
    require(block.state != block.right->state || (block.state != Block::kFree && block.state != Block::kHole),
            "neighbours were not merged");
    require(block.state != Block::kHole || heaps[block.home].knows_hole(&block), "a hole is unlisted");
    if (block.state != Block::kHole) mapped.push_back({block.address, block.size});
  });

  std::size_t listed[Block::kEdge + 1] = {};
  const auto count_list = [&](Block* block, Block::State state, std::size_t size) {
    for (; block; block = block->next, ++listed[state]) {
      require(block->state == state && (size == 0 || block->size == size), "a block is in the wrong list");
    }
  };
  for (std::size_t units = 0; units < std::size(shelves_); ++units) {
    count_list(shelves_[units], Block::kShelved, units * kAlignment);
  }
  for (const auto& [size, shelf] : size_classes) count_list(shelf, Block::kShelved, size);
  count_list(first_deferred_, Block::kDeferred, 0);
  for (Heap& heap : heaps) {
    heap.bins.for_each_from(kAlignment, [&](Block* block) {
      require(block->state == Block::kFree && *block->link == block, "a bin holds a block that is not free");
      ++listed[Block::kFree];
    });
  }
  for (const Block::State state : {Block::kFree, Block::kShelved, Block::kDeferred}) {
    require(listed[state] == in_state[state], "a block has dropped out of its list");
  }
  require(in_state[Block::kClaimed] == 0, "a claim was never settled");
  require(live == used, "the count of used bytes is wrong");
  require(with_memory == backed, "the count of backed bytes is wrong");
  return with_memory;
}

}  // namespace oakum
