// The slow path of the pools that neither split nor merge: "naive", "round", "none" and pinned memory.
#pragma once

#include "pool/supply.hpp"

namespace oakum {

// The size that such a pool allocates for a request. The classes are MXNet's.
std::size_t size_class(PoolKind kind, const Settings& settings, std::size_t size);

class PlainStore {
 public:
  explicit PlainStore(Supply& supply) : supply_(supply) {}

  // The request's size is a size class.
  Outcome allocate(const Request& request, SlowPath& path);
  // Frees every cached block whose work has finished.
  void release_idle(SlowPath& path);
  // The context is gone, and took every block with it. Live ones keep their records, with a size of 0.
  void forget_everything();
  bool empty() const { return blocks_ == 0; }

 private:
  std::optional<std::uintptr_t> take_from_another_lane(const Request& request);
  Outcome adopt(const Request& request, std::uintptr_t address);

  Supply& supply_;
  std::size_t blocks_ = 0;
};

}  // namespace oakum
