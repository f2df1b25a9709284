// A stand-in for cuDNN: handles, and no mathematics.
#include "../library_handles.hpp"

namespace oakum::sim {

constexpr Library kCudnn{.kind = "cudnn",
                         .handle_bytes = 9 << 20,
                         .allocation_failed = 4004,
                         .invalid_value = 2000,
                         .failed = 1001};

OAKUM_SIM_EXPORT int cudnnCreate(void** handle) { return oakum_sim_handle_create(kCudnn, __func__, handle); }

OAKUM_SIM_EXPORT int cudnnDestroy(void* handle) { return oakum_sim_handle_destroy(kCudnn, __func__, handle); }

OAKUM_SIM_EXPORT int cudnnSetStream(void* handle, void* stream) {
  return oakum_sim_handle_set_stream(kCudnn, __func__, handle, stream);
}

OAKUM_SIM_EXPORT int cudnnGetStream(void* handle, void** stream) {
  return oakum_sim_handle_get_stream(kCudnn, __func__, handle, stream);
}

}  // namespace oakum::sim
