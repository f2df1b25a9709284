// The device that a thread has chosen, for C callers and for CUDA.
#pragma once

#include <optional>

#include "driver/cuda_types.hpp"
#include "oakum.h"

namespace oakum {

inline constexpr int kUnchosen = OAKUM_ALL_DEVICES;

// What a choice replaced.
struct Binding {
  int device;
  bool changed_context;
  cu::Context context;
};

// May have to start the driver and make the GPU's context.
Binding bind_thread(int device);
// Declines where that would be slow.
std::optional<Binding> try_bind_thread(int device);
// To CUDA's runtime no context means GPU 0. With `keep_first` a thread that had none gets that GPU's, if it
// exists, for libraries that make it current only once in each thread.
void restore_thread(const Binding& earlier, bool keep_first);

// kUnchosen until it has been set, or worked out.
int default_device();
// Works it out if need be.
int settled_default_device();
void set_default_device(int device);
// This thread's choice, else the default.
int thread_device();

}  // namespace oakum
