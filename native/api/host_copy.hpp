// A copy of GPU memory in ordinary host memory.
//
// Pinning all of it would take 20 times as long as the copy. Instead several threads each pass pieces through
// their own slot of one small pinned buffer, which keeps both the bus and the host's memory busy.
#pragma once

#include "pool/pool.hpp"

namespace oakum {

// Part of a copy between a GPU's addresses and a stretch of host memory.
struct Piece {
  Range range;
  std::size_t offset;
};

class HostCopy {
 public:
  // Takes the host's memory, and copies nothing yet.
  HostCopy(Pool& pinned, const std::vector<Range>& ranges);
  ~HostCopy();
  HostCopy(const HostCopy&) = delete;

  void save();
  // Only what lies in `ranges`, which are in order.
  void restore(const std::vector<Range>& ranges);
  bool holds(std::uintptr_t address) const;

  std::size_t size = 0;

 private:
  std::byte* start() const;

  Pool& pinned_;
  std::vector<Piece> pieces_;
  std::byte* memory_ = nullptr;
};

// Copies in the same way between `range` and host memory that is the caller's.
void transfer(Pool& pinned, Range range, std::byte* host, bool to_host);

}  // namespace oakum
