// A stand-in for cuBLASLt: handles, and no mathematics.
#include "../library_handles.hpp"

namespace oakum::sim {

constexpr Library kCublasLt{
    .kind = "cublaslt", .handle_bytes = 1 << 20, .allocation_failed = 3, .invalid_value = 7, .failed = 1};

OAKUM_SIM_EXPORT int cublasLtCreate(void** handle) {
  return oakum_sim_handle_create(kCublasLt, __func__, handle);
}

OAKUM_SIM_EXPORT int cublasLtDestroy(void* handle) {
  return oakum_sim_handle_destroy(kCublasLt, __func__, handle);
}

}  // namespace oakum::sim
