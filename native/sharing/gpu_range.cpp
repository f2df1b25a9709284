#include "sharing/gpu_range.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <utility>

#include "api/presence.hpp"
#include "core/error.hpp"
#include "core/on_exit.hpp"
#include "neighbours/shortage.hpp"

namespace oakum {
namespace {

void* as_handle(int descriptor) { return reinterpret_cast<void*>(static_cast<std::intptr_t>(descriptor)); }

cu::AllocationProperties shareable_on(const Context& context) {
  cu::AllocationProperties properties{};
  properties.type = cu::kAllocationTypePinned;
  properties.handle_types = cu::kHandleTypePosixFileDescriptor;
  properties.location = {cu::kLocationTypeDevice, context.device};
  return properties;
}

// Under WSL the attribute can say yes to handles that the driver then refuses. A full card proves nothing.
bool survives_a_round_trip(Context& context, std::size_t page) {
  const Context::Scope scope(context);
  const cu::Api& api = context.api;
  const cu::AllocationProperties properties = shareable_on(context);
  constexpr int kType = cu::kHandleTypePosixFileDescriptor;
  cu::Allocation made = 0, imported = 0;
  int descriptor = -1;
  cu::Result result = api.MemCreate(&made, page, &properties, 0);
  if (result == cu::kSuccess) {
    result = api.MemExportToShareableHandle(&descriptor, made, kType, 0);
    if (result == cu::kSuccess) {
      result = api.MemImportFromShareableHandle(&imported, as_handle(descriptor), kType);
      if (result == cu::kSuccess) api.MemRelease(imported);
      ::close(descriptor);
    }
    api.MemRelease(made);
  }
  if (is_fatal(result)) context.check(result, "Sharing a page");
  return result == cu::kSuccess || result == cu::kOutOfMemory;
}

}  // namespace

std::size_t shareable_page(int index) {
  Context& context = Gpu::at(index).context;
  const DriverVisit visit(index);
  for (const int attribute : {cu::kAttributeVirtualMemoryManagement, cu::kAttributePosixFileDescriptor}) {
    if (!context.attribute(attribute)) return 0;
  }
  const cu::AllocationProperties properties = shareable_on(context);
  std::size_t page = 0;
  const cu::Result result =
      context.api.MemGetAllocationGranularity(&page, &properties, cu::kGranularityMinimum);
  return result == cu::kSuccess && survives_a_round_trip(context, page) ? page : 0;
}

GpuRange::GpuRange(int index, std::size_t size) : gpu_(Gpu::at(index)), size_(size) {
  Context& context = gpu_.context;
  const Context::Scope scope(context);
  context.check(context.api.MemAddressReserve(&address_, size, 0, 0, 0), "cuMemAddressReserve");
}

void GpuRange::require_room(std::size_t size) const {
  if (!address_) refuse("This range has been closed.");
  if (size > size_ - mapped_)
    refuse(size, " more bytes do not fit in a range with ", size_ - mapped_, " left.");
}

// The mapping keeps the memory alive, so the handle can go.
void GpuRange::map(cu::Allocation memory, std::size_t size, int access) {
  Context& context = gpu_.context;
  const cu::Address end = address_ + mapped_;
  chunks_.reserve(chunks_.size() + 1);
  context.check(context.api.MemMap(end, size, 0, memory, 0), "cuMemMap");
  const cu::AccessDescription description{{cu::kLocationTypeDevice, context.device}, access};
  const cu::Result result = context.api.MemSetAccess(end, size, &description, 1);
  if (result != cu::kSuccess) context.api.MemUnmap(end, size);
  context.check(result, "cuMemSetAccess");
  chunks_.push_back(size);
  mapped_ += size;
  weights_mapped += chunks_.size() == 1;
}

int GpuRange::grow(std::size_t size, bool asks) {
  if (!asks) return grow_once(size);
  int descriptor = -1;
  with_room_made([&] { descriptor = grow_once(size); });
  return descriptor;
}

int GpuRange::grow_once(std::size_t size) {
  require_room(size);
  Context& context = gpu_.context;
  const Context::Scope scope(context);
  const cu::AllocationProperties properties = shareable_on(context);
  cu::Allocation memory = 0;
  context.check(
      take_memory(context, size, [&] { return context.api.MemCreate(&memory, size, &properties, 0); }),
      "cuMemCreate");
  int descriptor = -1;
  const OnExit tidy([&] {
    context.api.MemRelease(memory);
    if (descriptor >= 0) ::close(descriptor);
  });
  context.check(
      context.api.MemExportToShareableHandle(&descriptor, memory, cu::kHandleTypePosixFileDescriptor, 0),
      "cuMemExportToShareableHandle");
  fcntl(descriptor, F_SETFD, FD_CLOEXEC);  // A program started from here would keep the memory alive.
  map(memory, size, cu::kAccessReadWrite);
  return std::exchange(descriptor, -1);
}

void GpuRange::attach(int descriptor, std::size_t size) {
  require_room(size);
  Context& context = gpu_.context;
  const Context::Scope scope(context);
  cu::Allocation memory = 0;
  context.check(context.api.MemImportFromShareableHandle(&memory, as_handle(descriptor),
                                                         cu::kHandleTypePosixFileDescriptor),
                "cuMemImportFromShareableHandle");
  const OnExit tidy([&] { context.api.MemRelease(memory); });
  map(memory, size, cu::kAccessRead);
}

void GpuRange::unmap() {
  if (chunks_.empty()) return;
  gpu_.finish_work("unmap shared memory");  // Unmapping does not wait by itself.
  const Context::Scope scope(gpu_.context);
  cu::Address chunk = address_;
  for (const std::size_t size : std::exchange(chunks_, {})) {
    gpu_.context.api.MemUnmap(chunk, size);
    chunk += size;
  }
  mapped_ = 0;
  --weights_mapped;
}

void GpuRange::close() noexcept {
  const OnExit forget([&] { address_ = mapped_ = 0; });
  if (!address_ || (obstacles & kAway)) return;  // Bare addresses are not worth a return.
  try {
    unmap();
    const Context::Scope scope(gpu_.context);
    gpu_.context.api.MemAddressFree(address_, size_);
  } catch (const std::exception&) {
    // The context is dead or capturing, or the process is exiting or forked. Unmapping is not safe then.
  }
}

}  // namespace oakum
