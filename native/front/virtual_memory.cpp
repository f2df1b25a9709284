// Hooks for cuMemCreate's memory, which lives until its last handle is released and its last mapping is gone.
#include "api/presence.hpp"
#include "core/notices.hpp"
#include "front/caller.hpp"
#include "front/charge.hpp"

namespace oakum::front {
namespace {

struct Pages {
  struct Mapping {
    std::size_t size;
    std::shared_ptr<Charge> charge;
  };

  std::mutex mutex;  // Held through the driver's call, since it reuses handles and addresses at once.
  std::multimap<cu::Allocation, std::shared_ptr<Charge>> handles;  // One entry for each reference.
  std::map<cu::Address, Mapping> mappings;
};

Pages& pages() {
  static auto* one = new Pages;
  return *one;
}

template <typename Call, typename Record>
cu::Result recorded(Call call, Record record) {
  const auto body = [&] {
    const std::lock_guard lock(pages().mutex);
    const cu::Result result = call();
    if (result == cu::kSuccess) record(pages());
    return result;
  };
  return hooked(body, call);
}

// PyTorch sized its expandable segments by the total that it was told. If they were turned on after that, and
// the limit has risen since, running out of memory is better than its segmentation fault.
bool would_outgrow_its_segment(int gpu, std::size_t size) {
  Meter& meter = memory_of(gpu).meter;
  const std::size_t shown = meter.least_total_shown;
  if (shown >= std::min<std::size_t>(meter.limit, Gpu::at(gpu).context.total)) return false;
  const std::string& caller = calling_library();
  if ((caller != "torch" && caller != "libc10_cuda") || meter.held_by(meter.row(caller)) + size <= shown)
    return false;
  post_notice("refused", gpu, size,
              "PyTorch's expandable segments cannot grow past the limit that held when CUDA started. Set "
              "PYTORCH_ALLOC_CONF before that, or start with the higher limit.");
  return true;
}

}  // namespace

cu::Result cuMemCreate(cu::Allocation* handle, std::size_t size, const cu::AllocationProperties* properties,
                       unsigned long long flags) {
  const auto call = [&] { return NEXT(cuMemCreate)(handle, size, properties, flags); };
  const auto counted = [&] {
    const bool on_a_gpu = properties && properties->location.type == cu::kLocationTypeDevice;
    const int gpu = on_a_gpu ? properties->location.id : -1;
    if (properties && !on_a_gpu)
      stay_for_good("a library has made pages in host memory, which no restore brings back");
    if (gpu < 0 || !driver_started() || gpu >= start_driver()) return call();
    const auto charge = would_outgrow_its_segment(gpu, size) ? nullptr : Charge::admit(gpu, size);
    if (!charge) return cu::kOutOfMemory;
    const cu::Result result = with_room(
        gpu, size, [&] { return recorded(call, [&](Pages& all) { all.handles.emplace(*handle, charge); }); });
    if (result == cu::kOutOfMemory) leave_first_refusal_to_the_caller();
    return result;
  };
  return hooked(counted, call);
}

cu::Result cuMemRetainAllocationHandle(cu::Allocation* handle, void* address) {
  return recorded([&] { return NEXT(cuMemRetainAllocationHandle)(handle, address); },
                  [&, at = reinterpret_cast<cu::Address>(address)](Pages& all) {
                    const auto after = all.mappings.upper_bound(at);
                    if (after == all.mappings.begin()) return;
                    const auto& [start, mapping] = *std::prev(after);
                    if (at - start < mapping.size) all.handles.emplace(*handle, mapping.charge);
                  });
}

cu::Result cuMemRelease(cu::Allocation handle) {
  return recorded([&] { return NEXT(cuMemRelease)(handle); },
                  [&](Pages& all) { all.handles.extract(handle); });
}

cu::Result cuMemMap(cu::Address address, std::size_t size, std::size_t offset, cu::Allocation handle,
                    unsigned long long flags) {
  return recorded([&] { return NEXT(cuMemMap)(address, size, offset, handle, flags); },
                  [&](Pages& all) {
                    const auto known = all.handles.find(handle);
                    if (known != all.handles.end()) all.mappings[address] = {size, known->second};
                  });
}

cu::Result cuMemUnmap(cu::Address address, std::size_t size) {
  return recorded([&] { return NEXT(cuMemUnmap)(address, size); },
                  [&](Pages& all) {
                    all.mappings.erase(all.mappings.lower_bound(address),
                                       all.mappings.lower_bound(address + size));
                  });
}

}  // namespace oakum::front
