// The functions of oakum.h.
#include <cstdio>

#include "api/pools.hpp"
#include "api/thread_device.hpp"
#include "core/error.hpp"

using namespace oakum;

struct oakum_stream {
  Pool& pool;
  void* handle;
  Pool::Route route;
  const std::uint64_t generation;
};

namespace {

thread_local char last_error[512];  // No destructor, so it can be used while its thread ends.

[[gnu::cold]] oakum_status remember(oakum_status status, const char* message) {
  std::snprintf(last_error, sizeof last_error, "%s", message);
  return status;
}

template <typename Body>
oakum_status guarded(Body body) {
  try {
    body();
    return OAKUM_OK;
  } catch (const Error& error) {
    return remember(error.status, error.what());
  } catch (const std::bad_alloc&) {
    return remember(OAKUM_OUT_OF_MEMORY, "The host has no memory left for Oakum's own records.");
  } catch (const std::exception& error) {
    return remember(OAKUM_DRIVER_ERROR, error.what());
  }
}

template <typename Type>
Type& required(Type* pointer, const char* name) {
  if (!pointer) refuse("The argument `", name, "` is null.");
  return *pointer;
}

// So that the block of a failed allocation is safe to free.
oakum_block& cleared(oakum_block* block) { return required(block, "block") = {}; }

bool is_empty(const oakum_block& block) {
  if (block.ptr && !block.opaque)
    refuse("This block is incomplete. Pass the whole record that Oakum filled in.");
  return !block.opaque;
}

std::uint64_t generation_of(const Pool& pool) { return pool.gpu ? pool.gpu->context.generation() : 0; }

}  // namespace

oakum_status oakum_set_device(int device) {
  return guarded([&] { bind_thread(device); });
}

oakum_status oakum_get_device(int* device) {
  return guarded([&] { required(device, "device") = thread_device(); });
}

oakum_status oakum_configure(int device, const char* name, const char* value) {
  return guarded([&] {
    configure(device, {{&required(name, "name"), value ? std::optional<std::string>(value) : std::nullopt}});
  });
}

oakum_status oakum_allocate(oakum_block* block, size_t size, void* stream) {
  return guarded([&] {
    oakum_block& result = cleared(block);
    Pool& pool = pool_of(thread_device());
    if (!pool.try_allocate(result, size, stream)) result = pool.allocate(size, stream);
  });
}

oakum_status oakum_open_stream(oakum_stream** opened, void* stream) {
  return guarded([&] {
    required(opened, "opened") = nullptr;
    Pool& pool = pool_of(thread_device());
    *opened = new oakum_stream{pool, stream, pool.route_to(stream), generation_of(pool)};
  });
}

oakum_status oakum_allocate_on(oakum_block* block, size_t size, oakum_stream* opened) {
  return guarded([&] {
    oakum_block& result = required(block, "block");
    const oakum_stream& stream = required(opened, "opened");
    if (stream.route.lane && stream.pool.try_allocate(result, size, stream.route)) return;
    result = {};
    if (!is_legacy(stream.handle) && stream.pool.context_changed_since(stream.generation)) {
      fail(OAKUM_CONTEXT_LOST, stream.pool.device, "This stream was opened before ",
           device_name(stream.pool.device), " was reset. Close it, and open a new one.");
    }
    if (!stream.pool.try_allocate(result, size, stream.handle))
      result = stream.pool.allocate(size, stream.handle);
  });
}

void oakum_close_stream(oakum_stream* opened) { delete opened; }

oakum_status oakum_note_capture(void* stream) {
  return guarded([&] {
    if (const int device = thread_device(); device != OAKUM_CPU) Gpu::at(device).note_capture(stream);
  });
}

oakum_status oakum_allocate_pinned(oakum_block* block, size_t size) {
  return guarded([&] {
    oakum_block& result = cleared(block);
    const int device = thread_device();
    result = (device == OAKUM_CPU ? pool_of(device) : pinned_pool_of(device)).allocate(size, nullptr);
  });
}

oakum_status oakum_record_stream(const oakum_block* block, void* stream) {
  return guarded([&] {
    if (!is_empty(required(block, "block"))) Pool::record_stream(*block, stream);
  });
}

oakum_status oakum_free(const oakum_block* block) {
  return guarded([&] {
    if (!is_empty(required(block, "block")) && !Pool::try_free(*block)) Pool::free(*block);
  });
}

oakum_status oakum_empty_cache(int device, size_t* released) {
  return guarded([&] {
    const std::size_t bytes = empty_cache(device);
    if (released) *released = bytes;
  });
}

oakum_status oakum_get_memory(int device, oakum_memory* memory) {
  return guarded([&] {
    Pool& pool = pool_of(device);
    const auto [used, cached, peak] = figures_of(device);
    required(memory, "memory") = {used, cached, peak, pool.limit(), pool.free_bytes(), pool.total_bytes()};
  });
}

oakum_status oakum_borrow_handle(oakum_handle* handle, const char* library, void* stream) {
  return guarded([&] {
    required(handle, "handle") = {};
    HandleLibrary& source = HandleLibrary::named(&required(library, "library"));
    const HandleShelf::Loan loan = borrow_handle(source, thread_device(), stream);
    *handle = {loan.handle, &source.shelf, loan.serial};
  });
}

oakum_status oakum_return_handle(const oakum_handle* handle) {
  return guarded([&] {
    auto* shelf = static_cast<HandleShelf*>(required(handle, "handle").opaque);
    if (!shelf) refuse("This handle was never borrowed.");
    shelf->give_back(handle->serial);
  });
}

const char* oakum_last_error(void) { return last_error; }
