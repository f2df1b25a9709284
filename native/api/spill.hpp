// A second pool for each GPU, which serves what the first cannot, with host pages where it must.
//
// Keeping the two apart means that a later block never lands on a slow page while the GPU has room.
#pragma once

#include "pool/gpu_backend.hpp"
#include "pool/pool.hpp"

namespace oakum {

class Spill {
 public:
  Spill(Pool& main, Meter& meter);

  void set_budget(std::size_t bytes) { backend_.budget = bytes; }
  // Frees its cache if the GPU could then hold the block and all that is live. Returns whether it freed any.
  bool make_way(std::size_t size);
  // For a request that the main pool has refused.
  std::optional<oakum_block> allocate(std::size_t size, const StreamIdentity& stream);

  std::size_t budget() const { return backend_.budget; }
  // The host memory that stands in for live blocks.
  std::size_t spilled() {
    return std::min<std::size_t>(backend_.on_host, round_up(pool.figures().used, backend_.page));
  }

 private:
  Pool& main_;
  SpillBackend& backend_;

 public:
  Pool pool;
};

}  // namespace oakum
