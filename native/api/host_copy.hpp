// A copy of GPU memory in ordinary host memory.
//
// Pinning all of it would take 20 times as long as the copy. Instead several threads each pass pieces through
// their own slot of one small pinned buffer, which keeps both the bus and the host's memory busy.
#pragma once

#include "pool/pool.hpp"

namespace oakum {

class HostCopy {
 public:
  // Takes the host's memory, and copies nothing yet.
  HostCopy(Pool& pinned, const std::vector<Range>& ranges);
  ~HostCopy();
  HostCopy(const HostCopy&) = delete;

  void save() { transfer(true); }
  // Only what lies in `ranges`, which are in order.
  void restore(const std::vector<Range>& ranges);

  std::size_t size = 0;

 private:
  struct Piece {
    Range range;
    std::size_t offset;
  };

  void transfer(bool to_host);
  void transfer_pieces(bool to_host, std::byte* slot, std::atomic<std::size_t>& next);

  Pool& pinned_;
  std::vector<Piece> pieces_;
  std::byte* memory_ = nullptr;
};

}  // namespace oakum
