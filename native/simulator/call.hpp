// What every function of the simulated driver does on the way in and out.
#pragma once

#include <string_view>
#include <type_traits>

#include "export.hpp"
#include "machine.hpp"

namespace oakum::sim {

// Ends the call with an error that the real driver would return too.
struct Refusal {
  Result error;
};

inline void require(bool condition, Result error = kInvalidValue) {
  if (!condition) throw Refusal{error};
}

// Aborts, for a mistake that a real driver would let pass, or punish only now and then.
[[noreturn]] void misuse(const char* format, ...) __attribute__((format(printf, 1, 2)));

// "cuMemAlloc" for "cuMemAlloc_v2".
std::string_view base_name(std::string_view symbol);

enum class Stage { kStarted, kAnyTime, kLookup, kLibrary, kCheckpoint };

Result run_call(const char* function, Stage stage, void (*body)(void*), void* closure);

// Checks that the call is allowed, counts it, applies planned failures, and runs `body` under the lock.
template <class Body>
Result call(const char* function, Body body, Stage stage = Stage::kStarted) {
  return run_call(function, stage, [](void* closure) { (*static_cast<Body*>(closure))(); }, &body);
}

// From now on, calls after a fork or during exit are misuse.
void watch_exit();

template <class Map>
auto& find_live(Map& map, typename Map::key_type handle, const char* what) {
  require(handle != nullptr, kInvalidHandle);
  auto found = map.find(handle);
  if (found == map.end()) {
    misuse("%s %p was destroyed, went with its context, or never existed", what, static_cast<void*>(handle));
  }
  return found->second;
}

// For results that the caller may decline.
template <class T>
void give(T* out, std::type_identity_t<T> value) {
  if (out != nullptr) *out = value;
}

// One signature of a driver function, and the CUDA version that introduced it.
struct EntryPoint {
  EntryPoint(const char* name, int since, void* legacy_form, void* per_thread_form);

  const char* symbol;
  int version;
  void* legacy;
  void* per_thread;
  const EntryPoint* next;
};

bool is_driver_function(std::string_view name);

template <auto kFunction>
struct PerThread;

template <class... Arguments, Result (*kFunction)(Arguments...)>
struct PerThread<kFunction> {
  // Copies and memsets can use the default stream without naming it. Other functions have only one form.
  static void* form(std::string_view name) {
    bool uses_a_stream = (std::is_same_v<Arguments, Stream> || ...) || name.starts_with("cuMemcpy") ||
                         name.starts_with("cuMemset");
    return reinterpret_cast<void*>(uses_a_stream ? run : kFunction);
  }

  static Result run(Arguments... arguments) {
    this_thread().null_is_per_thread = true;
    Result result = kFunction(arguments...);
    this_thread().null_is_per_thread = false;
    return result;
  }
};

}  // namespace oakum::sim

// Starts the definition of a driver function, exports it, and lists it for cuGetProcAddress.
#define DRIVER_FUNCTION(version, name, ...)                                           \
  OAKUM_SIM_EXPORT Result name(__VA_ARGS__);                                          \
  static const EntryPoint name##_entry(#name, version, reinterpret_cast<void*>(name), \
                                       PerThread<name>::form(#name));                 \
  Result name(__VA_ARGS__)

// Exports the form of `name` that programs built for per-thread default streams link to.
#define PER_THREAD_FORM(name, parameters, arguments) \
  OAKUM_SIM_EXPORT Result name##_ptsz parameters { return PerThread<name>::run arguments; }
