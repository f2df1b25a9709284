#include "api/host_copy.hpp"

#include <sched.h>
#include <sys/mman.h>

#include <cstring>
#include <future>

#include "core/error.hpp"
#include "core/host_memory.hpp"

namespace oakum {
namespace {

constexpr std::size_t kSlot = 2 * kMiB;  // One huge page, so that no two threads fault on the same.
constexpr std::size_t kMostThreads = 16;

std::size_t thread_count(std::size_t pieces) {
  cpu_set_t allowed{};
  sched_getaffinity(0, sizeof allowed, &allowed);
  return std::clamp<std::size_t>(std::min<std::size_t>(CPU_COUNT(&allowed), pieces), 1, kMostThreads);
}

// Returns the bytes.
std::size_t cut(const std::vector<Range>& ranges, std::vector<Piece>& pieces) {
  std::size_t size = 0;
  for (const Range& range : ranges) {
    for (std::size_t done = 0; done < range.size; done += kSlot) {
      pieces.push_back({{range.address + done, std::min(kSlot, range.size - done)}, size + done});
    }
    size += range.size;
  }
  return size;
}

struct Transfer {
  Pool& pinned;
  const std::vector<Piece>& pieces;
  std::byte* host;
  bool to_host;
  std::atomic<std::size_t> next{0};

  void run() {
    const Context::Scope scope(pinned.gpu->context);
    const std::size_t count = thread_count(pieces.size());
    const oakum_block slots = pinned.allocate(count * kSlot, nullptr);
    const OnExit give_back([&] { Pool::free(slots); });
    std::vector<std::future<void>> helpers;
    for (std::size_t number = 0; number < count; ++number) {
      std::byte* slot = static_cast<std::byte*>(slots.ptr) + number * kSlot;
      helpers.push_back(std::async([this, slot] { help(slot); }));
    }
    for (std::future<void>& helper : helpers) helper.get();
  }

  void help(std::byte* slot) {
    const Bypass bypass;  // The thread that waits for this one is inside.
    Context& context = pinned.gpu->context;
    const cu::Api& api = context.api;
    const Context::Scope scope(context);
    cu::Stream stream = nullptr;
    context.check(api.StreamCreate(&stream, cu::kStreamNonBlocking), "cuStreamCreate");
    const OnExit destroy([&] { api.StreamDestroy(stream); });

    for (std::size_t at = next++; at < pieces.size(); at = next++) {
      const auto [range, offset] = pieces[at];
      if (!to_host) std::memcpy(slot, host + offset, range.size);
      context.check(to_host ? api.MemcpyDtoHAsync(slot, range.address, range.size, stream)
                            : api.MemcpyHtoDAsync(range.address, slot, range.size, stream),
                    "A copy");
      context.check(api.StreamSynchronize(stream), "cuStreamSynchronize");
      if (to_host) std::memcpy(host + offset, slot, range.size);
    }
  }
};

}  // namespace

void transfer(Pool& pinned, Range range, std::byte* host, bool to_host) {
  std::vector<Piece> pieces;
  cut({range}, pieces);
  Transfer{pinned, pieces, host, to_host}.run();
}

HostCopy::HostCopy(Pool& pinned, const std::vector<Range>& ranges) : pinned_(pinned) {
  size = cut(ranges, pieces_);
  const std::size_t available = room_on_host();
  void* memory = size > available ? MAP_FAILED
                                  : mmap(nullptr, size + kSlot, PROT_READ | PROT_WRITE,
                                         MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) {
    fail(OAKUM_OUT_OF_MEMORY, OAKUM_CPU, "Cannot park ", format_size(size), " of GPU memory: the host has ",
         format_size(available), " available. Nothing was changed.");
  }
  madvise(memory, size + kSlot, MADV_HUGEPAGE);
  madvise(memory, size + kSlot, MADV_DONTFORK);
  memory_ = static_cast<std::byte*>(memory);
}

// Giving gigabytes back to the kernel can take as long as the copy did, and nobody needs to wait for it.
HostCopy::~HostCopy() {
  const auto unmap = [memory = memory_, bytes = size + kSlot] { munmap(memory, bytes); };
  try {
    size < kGiB ? unmap() : std::thread(unmap).detach();
  } catch (const std::system_error&) {
    unmap();
  }
}

void HostCopy::restore(const std::vector<Range>& ranges) {
  std::erase_if(pieces_, [&](const Piece& piece) {
    const auto after = std::ranges::upper_bound(ranges, piece.range.address, {}, &Range::address);
    return after == ranges.begin() || std::prev(after)->end() <= piece.range.address;
  });
  if (!pieces_.empty()) Transfer{pinned_, pieces_, start(), false}.run();
}

void HostCopy::save() { Transfer{pinned_, pieces_, start(), true}.run(); }

bool HostCopy::holds(std::uintptr_t address) const {
  const auto after =
      std::ranges::upper_bound(pieces_, address, {}, [](const Piece& each) { return each.range.address; });
  return after != pieces_.begin() && address < std::prev(after)->range.end();
}

std::byte* HostCopy::start() const {
  return reinterpret_cast<std::byte*>(round_up(reinterpret_cast<std::uintptr_t>(memory_), kSlot));
}

}  // namespace oakum
