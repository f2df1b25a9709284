#include "front/caller.hpp"

#include <errno.h>
#include <link.h>
#include <unwind.h>

#include <cstdint>
#include <filesystem>
#include <mutex>
#include <unordered_map>

namespace oakum::front {
namespace {

// A Python package goes by its top folder, unless that is the one which all NVIDIA's wheels share.
std::string short_name(const std::filesystem::path& file) {
  std::string name = file.filename();
  for (auto part = file.begin(); part != file.end(); ++part) {
    const auto inside = std::next(part);
    const bool holds_packages = *part == "site-packages" || *part == "dist-packages";
    if (holds_packages && inside != file.end()) name = *inside == "nvidia" ? file.filename() : *inside;
  }
  return name.substr(0, name.find('.'));
}

bool is_a_go_between(const std::filesystem::path& file) {
  const std::string name = file.filename();
  for (const char* start : {"libcuda.", "liboakum", "libcudart", "libffi"}) {
    if (name.starts_with(start)) return true;
  }
  return false;
}

// Empty for a go-between.
const std::string& library_at(std::uintptr_t code) {
  static std::mutex mutex;
  static auto* names = new std::unordered_map<std::uintptr_t, std::string>;
  std::unique_lock lock(mutex);
  if (const auto known = names->find(code); known != names->end()) return known->second;
  lock.unlock();  // The loader has a lock of its own, under which libraries may allocate.

  struct Search {
    std::uintptr_t code;
    const char* file;
  } search{code, "other"};
  // Unlike dladdr, this does not read through a library's hundred thousand symbols.
  dl_iterate_phdr(
      [](dl_phdr_info* library, std::size_t, void* state) {
        auto& wanted = *static_cast<Search*>(state);
        for (int at = 0; at < library->dlpi_phnum; ++at) {
          const auto& part = library->dlpi_phdr[at];
          if (part.p_type != PT_LOAD || wanted.code - library->dlpi_addr - part.p_vaddr >= part.p_memsz)
            continue;
          wanted.file = *library->dlpi_name ? library->dlpi_name : program_invocation_short_name;
          return 1;
        }
        return 0;
      },
      &search);
  std::string name = short_name(search.file);
  if (name.empty() || name == "oakum") name = "other";  // The ledger's own words.
  lock.lock();
  return names->try_emplace(code, is_a_go_between(search.file) ? "" : name).first->second;
}

// Unwinding costs more than an adopted allocation. But if the stack is as deep as it was last time, and the
// same return address is in the same place on it, then so is the caller.
struct Sighting {
  const void* frame;
  const std::uintptr_t* place;
  std::uintptr_t return_address;
  const std::string* library;
};

thread_local Sighting last_sighting;

}  // namespace

[[gnu::noinline, gnu::no_sanitize_address]] const std::string& calling_library() {
  const auto* const frame = static_cast<const std::uintptr_t*>(__builtin_frame_address(0));
  Sighting& last = last_sighting;
  if (last.frame == frame && *last.place == last.return_address) return *last.library;

  static const auto* unknown = new std::string("other");
  last = {nullptr, frame, 0, unknown};
  _Unwind_Backtrace(
      [](_Unwind_Context* context, void* state) {
        auto& found = *static_cast<Sighting*>(state);
        const std::string& library = library_at(_Unwind_GetIP(context) - 1);
        if (library.empty()) return _URC_NO_REASON;
        found = {nullptr, reinterpret_cast<const std::uintptr_t*>(_Unwind_GetCFA(context)),
                 _Unwind_GetIP(context), &library};
        return _URC_END_OF_STACK;
      },
      &last);
  // The return address lies somewhere below the caller's own part of the stack.
  while (!last.frame && last.place > frame) {
    if (*--last.place == last.return_address) last.frame = frame;
  }
  return *last.library;
}

}  // namespace oakum::front
