// Blocks from outside a capture that its graph uses. They are kept from reuse for as long as the graph lives.
#pragma once

#include <mutex>

#include "pool/lane.hpp"

namespace oakum {

class GraphHolds {
 public:
  // For a live block.
  void add(Block* block, const GraphGone& graph) {
    const std::lock_guard lock(mutex_);
    std::vector<GraphGone>& graphs = holds_[block];
    std::erase_if(graphs, is_gone);
    if (std::ranges::count(graphs, graph) == 0) graphs.push_back(graph);
  }

  // Defers the freed blocks whose graphs have all gone.
  void collect(const Timeline& timeline) {
    const std::lock_guard lock(mutex_);
    std::erase_if(holds_, [&](const auto& hold) {
      const auto& [block, graphs] = hold;
      if (!std::ranges::all_of(graphs, is_gone)) return false;
      Lane& lane = Lane::of(block);
      const std::lock_guard lane_lock(lane.lock);
      if (block->state != Block::kInGraph) return false;
      block->stamp = timeline.now();
      lane.defer(block);
      return true;
    });
  }

 private:
  static bool is_gone(const GraphGone& graph) { return *graph; }

  std::mutex mutex_;  // Before any lane's lock.
  std::unordered_map<Block*, std::vector<GraphGone>> holds_;
};

}  // namespace oakum
