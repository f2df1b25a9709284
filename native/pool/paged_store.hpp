// The paged pool's slow path: finds addresses for a block, and brings pages to them from wherever they idle.
#pragma once

#include "pool/extents.hpp"

namespace oakum {

class PagedStore {
 public:
  explicit PagedStore(Supply& supply) : supply_(supply), extents(supply) {}

  Outcome allocate(const Request& request, SlowPath& path);
  // Gives back every idle extent whose work has finished, and the addresses that are then empty.
  void release_idle(SlowPath& path);

 private:
  // How far the pool may grow, in three rising steps.
  struct Room {
    std::size_t freely;         // Before it looks for idle pages.
    std::size_t above_reserve;  // Before it waits for idle pages.
    std::size_t at_all;
    std::size_t largest_extent;
    bool tight;  // Demand has come close to all that the pool could hold.
  };

  enum class Step { kMapped, kAgain, kNoMemory };

  Room measure_room(std::size_t size, std::size_t most_held);
  bool add_addresses(Lane& lane, std::size_t size);
  Step map_site(const Request& request, Claims& site, std::size_t missing, bool has_deferred, SlowPath& path,
                std::size_t& most_held);
  Outcome borrow(const Request& request, SlowPath& path);

  Supply& supply_;
  std::size_t demand_ =
      0;  // The most that was live at a miss. An emptied cache starts afresh, unlike the peak.

 public:
  Extents extents;
};

}  // namespace oakum
