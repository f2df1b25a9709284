// Part of a file in memory. Unlike Python's mmap it keeps no descriptor, so there may be thousands.
#pragma once

#include <cstddef>

namespace oakum {

class HostMapping {
 public:
  // With `is_private`, a write copies the page, and no other mapping sees it.
  HostMapping(int descriptor, std::size_t offset, std::size_t size, bool writable, bool is_private);
  ~HostMapping();
  HostMapping(const HostMapping&) = delete;

  // Sets up the first `size` bytes at once, which is quicker than a fault for each page.
  void prefault(std::size_t size) const;
  // Frees the pages, for every process. They read as zeros afterwards.
  void erase() const;

  void* const start;
  const std::size_t size;
  const bool is_shared;
};

}  // namespace oakum
