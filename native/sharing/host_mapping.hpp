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
  // For a private mapping: copies every page, so that it no longer follows the file.
  void make_private() const;
  // For a private mapping: whether every page still follows the file. False if there is no telling.
  bool is_unwritten() const;

  void* const start;
  const std::size_t size;
  const bool is_shared;
};

}  // namespace oakum
