#include "library_handles.hpp"

#include "capture.hpp"
#include "contexts.hpp"
#include "memory.hpp"
#include "streams.hpp"
#include "work.hpp"

namespace oakum::sim {
namespace {

// Turns the driver's refusals into the library's codes. A planned failure is such a code already.
template <class Body>
int library_call(const Library& library, const char* function, Body body) {
  auto translated = [&] {
    try {
      body();
    } catch (const Refusal& refusal) {
      if (refusal.error == kOutOfMemory) throw Refusal{library.allocation_failed};
      throw Refusal{refusal.error == kInvalidValue ? library.invalid_value : library.failed};
    }
  };
  return call(function, translated, Stage::kLibrary);
}

LibraryHandle& library_handle(const Library& library, void* handle) {
  LibraryHandle& found = find_live(machine().library_handles, handle, "handle");
  if (found.kind != library.kind) misuse("the handle is from %s", found.kind.c_str());
  check_current(*found.card, "the handle");
  return found;
}

}  // namespace

int oakum_sim_handle_create(const Library& library, const char* function, void** handle) {
  return library_call(library, function, [&] {
    if (current_or_null() == nullptr)
      misuse("wrong context: none is current, so a real library would take GPU 0");
    require(handle != nullptr);
    Card& card = current_card();
    refuse_unsafe_call();
    // Each real library carries a CUDA runtime, which retains the primary context and never releases it.
    if (card.libraries_started.insert(library.kind).second) ++card.references;
    charge(card, library.handle_bytes);
    *handle = machine().new_handle<void*>();
    machine().library_handles.emplace(*handle, LibraryHandle{library.kind, &card, library.handle_bytes});
  });
}

// It frees device memory, so it waits for the context.
int oakum_sim_handle_destroy(const Library& library, const char* function, void* handle) {
  return library_call(library, function, [&] {
    Card& card = *library_handle(library, handle).card;
    refuse_unsafe_call();
    wait_for(all_work(card));
    refund(card, library_handle(library, handle).bytes);
    machine().library_handles.erase(handle);
  });
}

int oakum_sim_handle_set_stream(const Library& library, const char* function, void* handle, void* stream) {
  return library_call(library, function, [&] {
    LibraryHandle& found = library_handle(library, handle);
    stream_for_work(static_cast<Stream>(stream));
    found.stream = stream;
  });
}

int oakum_sim_handle_get_stream(const Library& library, const char* function, void* handle, void** stream) {
  return library_call(library, function, [&] {
    require(stream != nullptr);
    *stream = library_handle(library, handle).stream;
  });
}

int oakum_sim_handle_set_mode(const Library& library, const char* function, void* handle, const char* mode,
                              int value) {
  return library_call(library, function, [&] { library_handle(library, handle).modes[mode] = value; });
}

int oakum_sim_handle_get_mode(const Library& library, const char* function, void* handle, const char* mode,
                              int* value) {
  return library_call(library, function, [&] {
    require(value != nullptr);
    *value = library_handle(library, handle).modes[mode];
  });
}

}  // namespace oakum::sim
