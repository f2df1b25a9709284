// Everything that Oakum knows about one GPU, apart from its memory.
#pragma once

#include "driver/timeline.hpp"

namespace oakum {

struct Gpu {
  // Starts the driver, and makes no context. Throws OAKUM_NO_DEVICE with the reason.
  static Gpu& at(int index);
  // Null unless `at` has been called for it.
  static Gpu* if_known(int index);
  // Null unless the GPU has a context, whoever made it. Starts nothing.
  static Gpu* if_active(int index);

  explicit Gpu(int index) : context(index) {}

  // Waits for all queued work. Throws OAKUM_IN_USE during a graph capture, naming `purpose`.
  void finish_work(const char* purpose);

  // Before this thread begins a capture. End it with captures.stop_expecting().
  void expect_capture();
  // Once it has begun.
  void note_capture(void* stream);

  Context context;
  Captures captures{context};
  Timeline timeline{context, captures};
};

}  // namespace oakum
