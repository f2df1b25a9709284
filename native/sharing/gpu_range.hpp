// GPU memory that other processes can map. It lives while any process has a mapping of it, or a descriptor.
#pragma once

#include <vector>

#include "driver/gpu.hpp"

namespace oakum {

// The unit in which the GPU shares memory, or 0 if a trial shows that it cannot.
std::size_t shareable_page(int index);

// Addresses that are backed from the front, one chunk after another. Sizes are whole shareable pages.
class GpuRange {
 public:
  GpuRange(int index, std::size_t size);
  ~GpuRange() { close(); }
  GpuRange(const GpuRange&) = delete;

  // Adds new, writable memory, and returns a descriptor for it that the caller must close.
  // If it `asks`, neighbours make room for it.
  int grow(std::size_t size, bool asks);
  // Adds, read-only, the memory of a descriptor from `grow`. The caller keeps the descriptor.
  void attach(int descriptor, std::size_t size);
  // Waits for the GPU, and unmaps everything but keeps the addresses.
  void unmap();
  // Gives up the addresses too. What a dead context holds stays until the process ends.
  void close() noexcept;

  cu::Address address() const { return address_; }
  std::size_t mapped() const { return mapped_; }

 private:
  int grow_once(std::size_t size);
  void require_room(std::size_t size) const;
  void map(cu::Allocation memory, std::size_t size, int access);

  Gpu& gpu_;
  std::size_t size_, mapped_ = 0;
  cu::Address address_ = 0;
  std::vector<std::size_t> chunks_;
};

}  // namespace oakum
