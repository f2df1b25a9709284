// A stand-in for cuSPARSE: handles, and no mathematics.
#include "../library_handles.hpp"

namespace oakum::sim {

constexpr Library kCusparse{
    .kind = "cusparse", .handle_bytes = 1 << 20, .allocation_failed = 2, .invalid_value = 3, .failed = 1};

OAKUM_SIM_EXPORT int cusparseCreate(void** handle) {
  return oakum_sim_handle_create(kCusparse, __func__, handle);
}

OAKUM_SIM_EXPORT int cusparseDestroy(void* handle) {
  return oakum_sim_handle_destroy(kCusparse, __func__, handle);
}

OAKUM_SIM_EXPORT int cusparseSetStream(void* handle, void* stream) {
  return oakum_sim_handle_set_stream(kCusparse, __func__, handle, stream);
}

OAKUM_SIM_EXPORT int cusparseGetStream(void* handle, void** stream) {
  return oakum_sim_handle_get_stream(kCusparse, __func__, handle, stream);
}

OAKUM_SIM_EXPORT int cusparseSetPointerMode(void* handle, int mode) {
  return oakum_sim_handle_set_mode(kCusparse, __func__, handle, "pointer", mode);
}

OAKUM_SIM_EXPORT int cusparseGetPointerMode(void* handle, int* mode) {
  return oakum_sim_handle_get_mode(kCusparse, __func__, handle, "pointer", mode);
}

}  // namespace oakum::sim
