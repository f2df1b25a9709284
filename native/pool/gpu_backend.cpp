#include "pool/backend.hpp"

namespace oakum {
namespace {

class GpuBackend final : public Backend {
 public:
  explicit GpuBackend(Context& context) : context_(context), api_(context.api) {
    const DriverVisit visit(context.index);
    properties_.type = cu::kAllocationTypePinned;
    properties_.location = {cu::kLocationTypeDevice, context.device};
    int supported = 0;
    context.check(api_.DeviceGetAttribute(&supported, cu::kAttributeVirtualMemoryManagement, context.device),
                  "cuDeviceGetAttribute");
    has_pages = supported;
    total = context.total;
    page = 2 << 20;
    if (has_pages) {
      context.check(api_.MemGetAllocationGranularity(&page, &properties_, cu::kGranularityMinimum),
                    "cuMemGetAllocationGranularity");
    }
  }

  std::size_t free_bytes() override {
    std::size_t free = 0, whole = 0;
    context_.check(api_.MemGetInfo(&free, &whole), "cuMemGetInfo");
    return free;
  }

  std::optional<std::uintptr_t> allocate(std::size_t size) override {
    cu::Address address = 0;
    if (!fitted(api_.MemAlloc(&address, size), "cuMemAlloc")) return {};
    return address;
  }

  void free(std::uintptr_t address) override { context_.check(api_.MemFree(address), "cuMemFree"); }

  std::optional<std::uintptr_t> reserve(std::size_t size) override {
    cu::Address address = 0;
    if (!fitted(api_.MemAddressReserve(&address, size, page, 0, 0), "cuMemAddressReserve")) return {};
    return address;
  }

  void unreserve(Range range) override {
    context_.check(api_.MemAddressFree(range.address, range.size), "cuMemAddressFree");
  }

  std::optional<Physical> create(std::size_t size) override {
    cu::Allocation memory = 0;
    if (!fitted(api_.MemCreate(&memory, size, &properties_, 0), "cuMemCreate")) return {};
    return memory;
  }

  void release(Physical memory) override { context_.check(api_.MemRelease(memory), "cuMemRelease"); }

  // Page tables take GPU memory too, so either step can run out.
  bool map(Range range, Physical memory) override {
    if (!fitted(api_.MemMap(range.address, range.size, 0, memory, 0), "cuMemMap")) return false;
    const cu::AccessDescription access{properties_.location, cu::kAccessReadWrite};
    const cu::Result result = api_.MemSetAccess(range.address, range.size, &access, 1);
    if (result != cu::kSuccess) api_.MemUnmap(range.address, range.size);
    return fitted(result, "cuMemSetAccess");
  }

  void unmap(Range range) override { context_.check(api_.MemUnmap(range.address, range.size), "cuMemUnmap"); }

 private:
  bool fitted(cu::Result result, const char* call) {
    if (result != cu::kOutOfMemory) context_.check(result, call);
    return result == cu::kSuccess;
  }

  Context& context_;
  const cu::Api& api_;
  cu::AllocationProperties properties_{};
};

}  // namespace

std::unique_ptr<Backend> gpu_backend(Context& context) { return std::make_unique<GpuBackend>(context); }

}  // namespace oakum
