// What the stand-ins for cuBLAS and its kin ask of the simulated driver, which keeps their handles.
#pragma once

#include "export.hpp"

namespace oakum::sim {

struct Library {
  const char* kind;                 // As oakum_sim_live names it.
  unsigned long long handle_bytes;  // Of device memory.
  // The library's own status codes.
  int allocation_failed;
  int invalid_value;
  int failed;
};

OAKUM_SIM_EXPORT int oakum_sim_handle_create(const Library& library, const char* function, void** handle);
OAKUM_SIM_EXPORT int oakum_sim_handle_destroy(const Library& library, const char* function, void* handle);
OAKUM_SIM_EXPORT int oakum_sim_handle_set_stream(const Library& library, const char* function, void* handle,
                                                 void* stream);
OAKUM_SIM_EXPORT int oakum_sim_handle_get_stream(const Library& library, const char* function, void* handle,
                                                 void** stream);
// A mode is an integer that starts as 0.
OAKUM_SIM_EXPORT int oakum_sim_handle_set_mode(const Library& library, const char* function, void* handle,
                                               const char* mode, int value);
OAKUM_SIM_EXPORT int oakum_sim_handle_get_mode(const Library& library, const char* function, void* handle,
                                               const char* mode, int* value);

}  // namespace oakum::sim
