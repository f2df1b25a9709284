#include "sharing/host_mapping.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <cstring>
#include <vector>

#include "core/error.hpp"
#include "core/on_exit.hpp"
#include "core/text.hpp"

namespace oakum {
namespace {

// Linux 5.14 added these, and older C libraries lack their names.
constexpr int kPopulateRead = 22, kPopulateWrite = 23;
// Bits of an entry in /proc/self/pagemap.
constexpr std::uint64_t kPresentOrSwapped = 3ull << 62, kOfAFile = 1ull << 61;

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

void HostMapping::make_private() const {
  if (madvise(start, size, kPopulateWrite) == 0) return;
  // Atomic, since another thread may be writing to the same byte.
  for (std::size_t at = 0; at < size; at += getpagesize()) {
    __atomic_fetch_add(static_cast<volatile char*>(start) + at, 0, __ATOMIC_RELAXED);
  }
}

bool HostMapping::is_unwritten() const {
  const int table = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
  if (table < 0) return false;
  const OnExit close_table([&] { close(table); });
  const std::size_t page = getpagesize(), first = reinterpret_cast<std::uintptr_t>(start) / page;
  std::vector<std::uint64_t> entries((size + page - 1) / page);
  const auto bytes = static_cast<ssize_t>(entries.size() * sizeof entries[0]);
  if (pread(table, entries.data(), bytes, static_cast<off_t>(first * sizeof entries[0])) != bytes)
    return false;
  return std::ranges::none_of(
      entries, [](std::uint64_t entry) { return (entry & kPresentOrSwapped) && !(entry & kOfAFile); });
}

void HostMapping::erase() const { madvise(start, size, MADV_REMOVE); }

}  // namespace oakum
