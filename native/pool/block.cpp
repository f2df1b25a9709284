#include "pool/block.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <new>

#include "core/arithmetic.hpp"

namespace oakum {

void BlockRecords::add_slab() {
  constexpr std::size_t kFirstSlab = 8 * kKiB, kHugePage = 2 * kMiB;
  const std::size_t bytes = std::min(kFirstSlab << std::min<std::size_t>(slabs_.size(), 10), kHugePage);
  slabs_.reserve(slabs_.size() + 1);
  auto* first = static_cast<Block*>(operator new(bytes, std::align_val_t(bytes == kHugePage ? bytes : 64)));
  // With a million blocks, each record is otherwise a TLB miss as well as a cache miss.
  if (bytes == kHugePage) madvise(first, bytes, MADV_HUGEPAGE);

  while (!slabs_.empty() && slabs_.back().untouched != slabs_.back().end) {
    --available_;
    give_back(first_use());
  }
  slabs_.push_back({first, first, first + bytes / sizeof(Block)});
  available_ += bytes / sizeof(Block);
}

Block* BlockRecords::first_use() {
  Block* block = new (slabs_.back().untouched++) Block{};
  block->lane = lane_;
  return block;
}

}  // namespace oakum
