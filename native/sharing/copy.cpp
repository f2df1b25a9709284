#include "sharing/copy.hpp"

#include <cstring>

#include "core/error.hpp"
#include "driver/gpu.hpp"

namespace oakum {

void copy_bytes(Place to, Place from, std::size_t size) {
  if (size == 0) return;
  void* const target = reinterpret_cast<void*>(to.address);
  const void* const source = reinterpret_cast<const void*>(from.address);
  if (to.device == OAKUM_CPU && from.device == OAKUM_CPU) return void(std::memcpy(target, source, size));

  Context& context = Gpu::at(to.device == OAKUM_CPU ? from.device : to.device).context;
  const Context::Scope scope(context);
  if (to.device == OAKUM_CPU)
    return context.check(context.api.MemcpyDtoH(target, from.address, size), "cuMemcpyDtoH");
  if (from.device == OAKUM_CPU) {
    context.check(context.api.MemcpyHtoD(to.address, source, size), "cuMemcpyHtoD");
  } else {
    context.check(context.api.MemcpyDtoD(to.address, from.address, size), "cuMemcpyDtoD");
  }
  context.check(context.api.StreamSynchronize(nullptr), "cuStreamSynchronize");  // Both return once queued.
}

}  // namespace oakum
