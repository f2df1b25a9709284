// Python's Buffer: one block, and the views that other libraries have of it. The GIL guards its members.
#pragma once

#include <utility>

#include "api/pools.hpp"
#include "python/bridge.hpp"

namespace oakum::python {

struct Buffer {
  Buffer(const oakum_block& block_, std::size_t size_, Pool& pool_, void* stream_)
      : block(block_), size(size_), pool(pool_), stream(stream_) {}
  Buffer(const Buffer&) = delete;
  ~Buffer() { release(); }

  void require_live() const {
    if (freed) refuse("This buffer has been freed.");
  }
  bool on_gpu() const { return pool.device != OAKUM_CPU; }

  // The memory stays while there are views, even after free().
  void add_view() { ++views; }
  void drop_view() {
    if (--views == 0 && freed) release();
  }

  void release() noexcept {
    if (!block.opaque) return;
    const oakum_block mine = std::exchange(block, {});
    if (!Pool::try_free(mine)) [[unlikely]] {
      without_gil([&] { Pool::free(mine); });
    }
  }

  oakum_block block;
  const std::size_t size;
  Pool& pool;
  void* const stream;  // Only to compare, since it may have been destroyed.
  int views = 0;
  bool freed = false;
  bool has_silent_view = false;  // The CUDA array interface never says when its view ends.
};

// A new Buffer with the same bytes, on the host or else where this one is. The copy has finished.
nb::object copy_of(Buffer& buffer, bool on_host);

// Adds DLPack and the CUDA array interface.
void bind_exchange(nb::class_<Buffer>& type);
// For the buffer protocol.
int get_host_view(PyObject* self, Py_buffer* view, int flags);
void release_host_view(PyObject* self, Py_buffer* view);

}  // namespace oakum::python
