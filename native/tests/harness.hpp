// What the native tests share: a check, and the simulated driver's functions by name.
#pragma once

#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "oakum.h"

#define CHECK(condition) check((condition), #condition, __FILE__, __LINE__)
#define CHECK_OK(call) CHECK((call) == OAKUM_OK)
#define CHECK_FAILS(call, status, words) CHECK((call) == (status) && std::strstr(oakum_last_error(), words))

inline constexpr std::size_t kMebibyte = 1 << 20;

inline void check(bool holds, const char* condition, const char* file, int line) {
  if (holds) return;
  std::fprintf(stderr, "%s:%d: %s\nThe last error: %s\n", file, line, condition, oakum_last_error());
  std::abort();
}

template <typename Result = int, typename... Arguments>
Result simulator(const char* name, Arguments... arguments) {
  static void* library = dlopen("libcuda.so.1", RTLD_NOW);
  void* function = library ? dlsym(library, name) : nullptr;
  check(function != nullptr, name, __FILE__, __LINE__);
  return reinterpret_cast<Result (*)(Arguments...)>(function)(arguments...);
}

struct OpaqueTestStream;
using TestStream = OpaqueTestStream*;

inline TestStream create_stream() {
  TestStream stream = nullptr;
  CHECK(simulator("cuStreamCreate", &stream, 1u) == 0);
  return stream;
}

inline oakum_memory memory_of(int device) {
  oakum_memory memory{};
  CHECK_OK(oakum_get_memory(device, &memory));
  return memory;
}
