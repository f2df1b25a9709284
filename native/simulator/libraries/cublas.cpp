// A stand-in for cuBLAS: handles, and no mathematics.
#include "../library_handles.hpp"

namespace oakum::sim {

constexpr Library kCublas{
    .kind = "cublas", .handle_bytes = 64 << 20, .allocation_failed = 3, .invalid_value = 7, .failed = 1};

OAKUM_SIM_EXPORT int cublasCreate_v2(void** handle) {
  return oakum_sim_handle_create(kCublas, __func__, handle);
}

OAKUM_SIM_EXPORT int cublasDestroy_v2(void* handle) {
  return oakum_sim_handle_destroy(kCublas, __func__, handle);
}

OAKUM_SIM_EXPORT int cublasSetStream_v2(void* handle, void* stream) {
  return oakum_sim_handle_set_stream(kCublas, __func__, handle, stream);
}

OAKUM_SIM_EXPORT int cublasGetStream_v2(void* handle, void** stream) {
  return oakum_sim_handle_get_stream(kCublas, __func__, handle, stream);
}

OAKUM_SIM_EXPORT int cublasSetPointerMode_v2(void* handle, int mode) {
  return oakum_sim_handle_set_mode(kCublas, __func__, handle, "pointer", mode);
}

OAKUM_SIM_EXPORT int cublasGetPointerMode_v2(void* handle, int* mode) {
  return oakum_sim_handle_get_mode(kCublas, __func__, handle, "pointer", mode);
}

OAKUM_SIM_EXPORT int cublasSetMathMode(void* handle, int mode) {
  return oakum_sim_handle_set_mode(kCublas, __func__, handle, "math", mode);
}

OAKUM_SIM_EXPORT int cublasGetMathMode(void* handle, int* mode) {
  return oakum_sim_handle_get_mode(kCublas, __func__, handle, "math", mode);
}

OAKUM_SIM_EXPORT int cublasSetAtomicsMode(void* handle, int mode) {
  return oakum_sim_handle_set_mode(kCublas, __func__, handle, "atomics", mode);
}

OAKUM_SIM_EXPORT int cublasGetAtomicsMode(void* handle, int* mode) {
  return oakum_sim_handle_get_mode(kCublas, __func__, handle, "atomics", mode);
}

OAKUM_SIM_EXPORT int cublasSetSmCountTarget(void* handle, int mode) {
  return oakum_sim_handle_set_mode(kCublas, __func__, handle, "multiprocessors", mode);
}

OAKUM_SIM_EXPORT int cublasGetSmCountTarget(void* handle, int* mode) {
  return oakum_sim_handle_get_mode(kCublas, __func__, handle, "multiprocessors", mode);
}

}  // namespace oakum::sim
