// Free blocks by size, found in constant time: 32 bins for each power of two, and a bitmap of the filled
// ones.
#pragma once

#include <algorithm>
#include <bit>

#include "pool/block.hpp"

namespace oakum {

// Lists end in a block of size 0 that may be scribbled on, which saves a branch in every operation.
class Bins {
 public:
  Bins() { std::ranges::fill(heads_, &end_); }
  Bins(const Bins&) = delete;

  void insert(Block* block) {
    const unsigned bin = bin_of(block->size);
    block->next = heads_[bin];
    block->next->link = &block->next;
    block->link = &heads_[bin];
    heads_[bin] = block;
    filled_[bin / 64] |= bit(bin % 64);
    filled_words_ |= bit(bin / 64);
  }

  void remove(Block* block) {
    const unsigned bin = bin_of(block->size);
    *block->link = block->next;
    block->next->link = block->link;
    filled_[bin / 64] &= ~(std::uint64_t{heads_[bin] == &end_} << bin % 64);
    filled_words_ &= ~(std::uint64_t{filled_[bin / 64] == 0} << bin / 64);
  }

  // A block of at least `size`, within about 3% of the best fit. It can overlook one in `size`'s own bin.
  Block* find(std::size_t size) {
    const unsigned own = bin_of(size);
    return first_from(own + (heads_[own]->size < size));
  }

  // Overlooks none.
  Block* search(std::size_t size) {
    for (Block* block = heads_[bin_of(size)]; block != &end_; block = block->next) {
      if (block->size >= size) return block;
    }
    return find(size);
  }

  // Visits every block of at least `size`, and perhaps a few just below, small ones first.
  template <typename Visit>
  void for_each_from(std::size_t size, Visit visit) {
    for (Block* first = first_from(bin_of(size)); first; first = first_from(bin_of(first->size) + 1)) {
      for (Block* block = first; block != &end_; block = block->next) visit(block);
    }
  }

 private:
  static constexpr unsigned kWords = 19;  // Enough for 2^48 bytes, and a word beyond.

  static std::uint64_t bit(unsigned index) { return std::uint64_t{1} << index; }

  static unsigned bin_of(std::size_t size) {
    const std::size_t units = size / kAlignment;
    const unsigned shift = std::bit_width(units | 32) - 6;
    return static_cast<unsigned>(shift * 32 + (units >> shift));
  }

  Block* first_from(unsigned bin) {
    if (const std::uint64_t above = filled_[bin / 64] >> bin % 64)
      return heads_[bin + std::countr_zero(above)];
    const std::uint64_t words = filled_words_ & (~std::uint64_t{1} << bin / 64);
    if (!words) return nullptr;
    const unsigned word = std::countr_zero(words);
    return heads_[word * 64 + std::countr_zero(filled_[word])];
  }

  Block end_{};
  std::uint64_t filled_words_ = 0;
  std::uint64_t filled_[kWords] = {};
  Block* heads_[kWords * 64];
};

}  // namespace oakum
