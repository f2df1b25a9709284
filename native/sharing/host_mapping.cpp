#include "sharing/host_mapping.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "core/error.hpp"
#include "core/text.hpp"

namespace oakum {
namespace {

// Linux 5.14 added these, and older C libraries lack their names.
constexpr int kPopulateRead = 22, kPopulateWrite = 23;

void* map(int descriptor, std::size_t offset, std::size_t size, bool writable, bool is_shared) {
  // Before Linux 6.7 a file that is sealed against writing refuses every shared mapping.
  void* start =
      mmap(nullptr, size, writable ? PROT_READ | PROT_WRITE : PROT_READ,
           is_shared ? MAP_SHARED : MAP_PRIVATE | MAP_NORESERVE, descriptor, static_cast<off_t>(offset));
  if (start != MAP_FAILED) return start;
  const int error = errno;
  fail(error == ENOMEM ? OAKUM_OUT_OF_MEMORY : OAKUM_UNAVAILABLE, OAKUM_CPU, "Cannot map ", format_size(size),
       " of shared host memory: ", std::strerror(error), ".");
}

}  // namespace

HostMapping::HostMapping(int descriptor, std::size_t offset, std::size_t size_, bool writable,
                         bool is_private)
    : start(map(descriptor, offset, size_, writable, writable && !is_private)),
      size(size_),
      is_shared(writable && !is_private) {}

HostMapping::~HostMapping() { munmap(start, size); }

void HostMapping::prefault(std::size_t wanted) const {
  madvise(start, std::min(wanted, size), is_shared ? kPopulateWrite : kPopulateRead);  // Only a hint.
}

void HostMapping::erase() const { madvise(start, size, MADV_REMOVE); }

}  // namespace oakum
