// Blocks taken out of their heaps, so that no lane stays locked during a driver call or a wait.
#pragma once

#include "pool/lane.hpp"

namespace oakum {

// Whatever happens, each piece goes back to its heap: as a free block if it has memory, else as a hole.
class Claims {
 public:
  struct Piece {
    Block* block;
    bool has_memory;
  };

  Claims() = default;
  Claims(const Claims&) = delete;

  ~Claims() {
    for (const Piece& piece : pieces) {
      const std::lock_guard lock(Lane::of(piece.block).lock);
      put_back(piece);
    }
  }

  // Hold the lane's lock.
  Block* add(Block* block, Range part) {
    const bool has_memory = block->state == Block::kFree;
    Piece& piece = pieces.emplace_back();
    try {
      piece = {Lane::of(block).heaps[block->home].claim(block, part), has_memory};
    } catch (...) {
      pieces.pop_back();
      throw;
    }
    newest = std::max(newest, piece.block->stamp);
    return piece.block;
  }

  // For pieces of one lane, whose lock is held.
  void put_back_now() {
    for (const Piece& piece : pieces) put_back(piece);
    pieces.clear();
  }

  std::vector<Piece> pieces;
  Stamp newest = 0;

 private:
  static void put_back(const Piece& piece) {
    Heap& heap = Lane::of(piece.block).heaps[piece.block->home];
    piece.has_memory ? void(heap.put(piece.block)) : heap.put_hole(piece.block);
  }
};

}  // namespace oakum
