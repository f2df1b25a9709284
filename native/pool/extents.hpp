// The paged pool's physical memory. An extent is one driver allocation: it maps whole, or not at all.
#pragma once

#include <map>

#include "pool/claims.hpp"
#include "pool/supply.hpp"

namespace oakum {

// Hold the supply's mutex.
class Extents {
 public:
  struct Plan {
    std::size_t room;            // How much more may be taken from the backend.
    std::size_t largest_extent;  // To create.
  };

  explicit Extents(Supply& supply) : supply_(supply), backend_(supply.backend) {}

  // Unmapped, and still held.
  std::size_t spare_bytes() const { return spare_bytes_; }
  bool empty() const { return mapped_.empty() && spares_.empty(); }

  // Claims extents in which nothing is live, one a piece, up to at least `wanted` bytes. Returns their bytes.
  std::size_t claim_idle(Claims& claims, std::size_t wanted, bool only_quiet, const Lane* last_to_give);
  // Turns claimed extents into spares. Unmapping does not wait for the device, so their stamps must have
  // passed.
  void unmap(Claims& claims);
  // Gives memory to every piece that has none, spares first. Does all or nothing. If the backend runs out,
  // returns how many bytes the pool would have held had it not.
  std::optional<std::size_t> fill(Claims& site, Plan plan);
  void release_spares(std::size_t longer_than = 0);

  std::vector<Range> ranges() const;
  // Gives all memory back, and remembers where it was.
  void park();
  // Forgets the parked extents in which nothing is live any more.
  void drop_idle();
  // Puts new memory there. False if the backend runs out.
  bool bring_back();
  void end_parking() { parked_ = false; }
  bool is_parked() const { return parked_; }

  // Throws unless `blocks` are exactly what is mapped.
  void check(std::vector<Range> blocks) const;

 private:
  struct Extent {
    std::size_t size;
    Backend::Physical memory;
    bool present = true;
  };
  using Spares = std::multimap<std::size_t, Backend::Physical>;
  struct Placed {
    Range range;
    Backend::Physical memory;
    bool is_new, is_mapped;
  };

  void forget(Claims::Piece& piece);
  void add_spare(Extent extent);
  void release_spare(Spares::iterator spare);
  void undo(const std::vector<Placed>& placed, std::size_t held_before);

  Supply& supply_;
  Backend& backend_;
  std::map<std::uintptr_t, Extent> mapped_;
  Spares spares_;
  std::size_t spare_bytes_ = 0;
  bool parked_ = false;
};

}  // namespace oakum
