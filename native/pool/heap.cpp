#include "pool/heap.hpp"

#include "core/arithmetic.hpp"

namespace oakum {
namespace {

// Walks from a hole in one direction until `size` bytes are covered, starting at the free block behind it.
std::optional<Heap::Site> walk(Block* hole, Block* Block::* ahead, Block* Block::* behind, std::size_t size,
                               std::size_t page, std::size_t missing_to_beat) {
  Block* const start = (hole->*behind)->state == Block::kFree ? hole->*behind : hole;
  std::size_t covered = 0, missing = 0;
  for (Block* block = start; block->state == Block::kFree || block->state == Block::kHole;
       block = block->*ahead) {
    const bool is_hole = block->state == Block::kHole;
    const std::size_t part = std::min(block->size, round_up(size - covered, is_hole ? page : 1));
    covered += part;
    missing += is_hole ? part : 0;
    if (missing >= missing_to_beat) break;
    if (covered < size) continue;
    if (ahead == &Block::right) return Heap::Site{start, {start->address, covered}, missing};
    return Heap::Site{block, {start->end() - covered, covered}, missing};
  }
  return {};
}

}  // namespace

void Heap::add_addresses(Range range) {
  records_.prepare(3);
  Block* const blocks[] = {records_.take(), records_.take(), records_.take()};
  for (int at = 0; at < 3; ++at) {
    Block& block = *blocks[at];
    block.address = at == 2 ? range.end() : range.address;
    block.size = at == 1 ? range.size : 0;
    block.left = at == 0 ? nullptr : blocks[at - 1];
    block.right = at == 2 ? nullptr : blocks[at + 1];
    block.state = Block::kEdge;
    block.home = home_;
  }
  put_hole(blocks[1]);
}

std::vector<Range> Heap::remove_empty_ranges() {
  std::vector<Range> ranges;
  std::erase_if(holes_, [&](Block* hole) {
    if (hole->left->state != Block::kEdge || hole->right->state != Block::kEdge) return false;
    ranges.push_back({hole->address, hole->size});
    for (Block* block : {hole->left, hole->right, hole}) records_.give_back(block);
    return true;
  });
  return ranges;
}

std::optional<Heap::Site> Heap::best_site(std::size_t size, std::size_t page) const {
  std::optional<Site> best;
  for (Block* hole : holes_) {
    for (const bool rightwards : {true, false}) {
      const auto ahead = rightwards ? &Block::right : &Block::left;
      const auto behind = rightwards ? &Block::left : &Block::right;
      if (const auto site = walk(hole, ahead, behind, size, page, best ? best->missing : kUnlimited))
        best = site;
    }
  }
  return best;
}

Block* Heap::claim(Block* block, Range part) {
  records_.prepare(2);
  const bool is_hole = block->state == Block::kHole;
  const auto keep = [&](Block* rest) { is_hole ? void(holes_.insert(rest)) : bins.insert(rest); };
  is_hole ? void(holes_.erase(block)) : bins.remove(block);
  if (block->address != part.address) {
    block = split(block, part.address - block->address);
    keep(block->left);
  }
  if (block->size != part.size) keep(split(block, part.size));
  block->state = Block::kClaimed;
  return block;
}

void Heap::put_hole(Block* block) {
  if (block->right->state == Block::kHole) {
    holes_.erase(block->right);
    merge(block, block->right);
  }
  if (block->left->state == Block::kHole) block = merge(block->left, block);
  block->state = Block::kHole;
  block->stamp = 0;
  holes_.insert(block);
}

}  // namespace oakum
