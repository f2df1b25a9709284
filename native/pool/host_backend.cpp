#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>

#include "core/arithmetic.hpp"
#include "core/host_memory.hpp"
#include "pool/backend.hpp"

namespace oakum {
namespace {

// The kernel backs an address when it is first written, so there is nothing to create or to map.
class HostBackend : public Backend {
 public:
  HostBackend() {
    total = static_cast<std::size_t>(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE);
    page = 64 * kKiB;  // The largest that Linux uses.
  }

  std::size_t free_bytes() override { return std::min(free_on_host(), total); }

  std::optional<std::uintptr_t> allocate(std::size_t size) override {
    void* memory = nullptr;
    if (size > free_bytes_if_large(size) || posix_memalign(&memory, kAlignment, size) != 0) return {};
    return reinterpret_cast<std::uintptr_t>(memory);
  }

  void free(Range range) override { std::free(start(range)); }

  std::optional<std::uintptr_t> reserve(std::size_t size) override {
    void* memory = mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED) return {};
    return reinterpret_cast<std::uintptr_t>(memory);
  }

  void unreserve(Range range) override { munmap(start(range), range.size); }
  std::optional<Physical> create(std::size_t) override { return 0; }
  void release(Physical, std::size_t) override {}
  bool map(Range range, Physical) override {
    return mprotect(start(range), range.size, PROT_READ | PROT_WRITE) == 0;
  }

  // It stays writable: a change of protection at every hole would run into the kernel's limit on mappings.
  void unmap(Range range) override { madvise(start(range), range.size, MADV_DONTNEED); }

 protected:
  // The kernel would promise it anyway, and kill the process when it is written.
  std::size_t free_bytes_if_large(std::size_t size) { return size < 16 * kMiB ? kUnlimited : free_bytes(); }

  static void* start(Range range) { return reinterpret_cast<void*>(range.address); }
};

class PinnedBackend final : public HostBackend {
 public:
  explicit PinnedBackend(Context& context) : context_(context) { has_pages = false; }

  std::optional<std::uintptr_t> allocate(std::size_t size) override {
    if (size > free_bytes_if_large(size)) return {};
    void* memory = nullptr;
    const cu::Result result = context_.api.MemHostAlloc(&memory, size, cu::kHostAllocPortable);
    if (result == cu::kOutOfMemory) return {};
    context_.check(result, "cuMemHostAlloc");
    return reinterpret_cast<std::uintptr_t>(memory);
  }

  void free(Range range) override { context_.check(context_.api.MemFreeHost(start(range)), "cuMemFreeHost"); }

 private:
  Context& context_;
};

}  // namespace

std::unique_ptr<Backend> host_backend() { return std::make_unique<HostBackend>(); }
std::unique_ptr<Backend> pinned_backend(Context& context) { return std::make_unique<PinnedBackend>(context); }

}  // namespace oakum
