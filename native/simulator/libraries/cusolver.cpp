// A stand-in for cuSOLVER: handles, and no mathematics.
#include "../library_handles.hpp"

namespace oakum::sim {

constexpr Library kCusolver{
    .kind = "cusolver", .handle_bytes = 1 << 20, .allocation_failed = 2, .invalid_value = 3, .failed = 1};

OAKUM_SIM_EXPORT int cusolverDnCreate(void** handle) {
  return oakum_sim_handle_create(kCusolver, __func__, handle);
}

OAKUM_SIM_EXPORT int cusolverDnDestroy(void* handle) {
  return oakum_sim_handle_destroy(kCusolver, __func__, handle);
}

OAKUM_SIM_EXPORT int cusolverDnSetStream(void* handle, void* stream) {
  return oakum_sim_handle_set_stream(kCusolver, __func__, handle, stream);
}

OAKUM_SIM_EXPORT int cusolverDnGetStream(void* handle, void** stream) {
  return oakum_sim_handle_get_stream(kCusolver, __func__, handle, stream);
}

OAKUM_SIM_EXPORT int cusolverDnSetDeterministicMode(void* handle, int mode) {
  if (mode != 1 && mode != 2) return kCusolver.invalid_value;
  return oakum_sim_handle_set_mode(kCusolver, __func__, handle, "deterministic", mode);
}

OAKUM_SIM_EXPORT int cusolverDnGetDeterministicMode(void* handle, int* mode) {
  const int status = oakum_sim_handle_get_mode(kCusolver, __func__, handle, "deterministic", mode);
  if (status == 0 && *mode == 0) *mode = 1;  // It has never been set.
  return status;
}

}  // namespace oakum::sim
