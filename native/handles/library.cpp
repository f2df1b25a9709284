#include "handles/library.hpp"

#include <dlfcn.h>

#include <algorithm>

#include "core/arithmetic.hpp"
#include "core/error.hpp"
#include "core/text.hpp"

namespace oakum {
namespace {

// clang-format off
constexpr HandleLibrary::Recipe kRecipes[] = {
    {"cublas", {"libcublas.so.13", "libcublas.so.12"}, 13000, "cublasCreate_v2", "cublasDestroy_v2",
     "cublasSetStream_v2",  // This also gives it back its own workspace.
     {{{"cublasSetPointerMode_v2", 0}, {"cublasSetMathMode", 0}, {"cublasSetAtomicsMode", 0},
       {"cublasSetSmCountTarget", 0}, {"cublasSetEmulationStrategy", 0}}}, {3, 3}},
    {"cublaslt", {"libcublasLt.so.13", "libcublasLt.so.12"}, 13000, "cublasLtCreate", "cublasLtDestroy",
     nullptr, {}, {3, 3}},
    {"cudnn", {"libcudnn.so.9", "libcudnn.so.8"}, 0, "cudnnCreate", "cudnnDestroy",
     "cudnnSetStream", {}, {4004, 2}, true},
    {"cusolver", {"libcusolver.so.12", "libcusolver.so.11"}, 13000, "cusolverDnCreate", "cusolverDnDestroy",
     "cusolverDnSetStream",
     {{{"cusolverDnSetDeterministicMode", 1}, {"cusolverDnSetMathMode", 1}}}, {2, 2}},
    {"cusparse", {"libcusparse.so.12", nullptr}, 0, "cusparseCreate", "cusparseDestroy",
     "cusparseSetStream", {{{"cusparseSetPointerMode", 0}}}, {2, 2}},
};
// clang-format on

// On a full card the libraries also fail with "not initialised" or "internal error".
constexpr std::size_t kNearlyFull = 256 * kMiB;

std::vector<HandleLibrary*>& libraries() {
  static auto* all = [] {
    auto* made = new std::vector<HandleLibrary*>;
    for (const auto& recipe : kRecipes) made->push_back(new HandleLibrary(recipe));
    return made;
  }();
  return *all;
}

}  // namespace

HandleLibrary& HandleLibrary::named(std::string_view name) {
  const std::string wanted = tidied(name);
  for (HandleLibrary* library : libraries()) {
    if (wanted == library->recipe.name) return *library;
  }
  refuse("Unknown library ", in_quotes(name),
         ". Oakum knows cublas, cublaslt, cudnn, cusolver and cusparse. Use a HandlePool for any other.");
}

void* HandleLibrary::open(bool may_load) const {
  for (const char* file : recipe.files) {
    if (void* library = file ? dlopen(file, RTLD_NOW | (may_load ? 0 : RTLD_NOLOAD)) : nullptr)
      return library;
  }
  return nullptr;
}

const HandleLibrary::Functions& HandleLibrary::functions() {
  if (const Functions* known = functions_) return *known;
  void* library = open(false);
  if (!library) library = open(true);
  Functions found{};
  const auto find = [&](auto& function, const char* name) {
    void* address = library && name ? dlsym(library, name) : nullptr;
    function = reinterpret_cast<std::remove_reference_t<decltype(function)>>(address);
  };
  find(found.create, recipe.create);
  find(found.destroy, recipe.destroy);
  find(found.set_stream, recipe.set_stream);
  for (int at = 0; at < kMostModes; ++at) find(found.set_mode[at], recipe.modes[at].setter);
  if (!found.create || !found.destroy || (recipe.set_stream && !found.set_stream)) {
    fail(OAKUM_UNAVAILABLE, kNoParticularDevice, "Cannot borrow a ", recipe.name,
         " handle: ", recipe.files[0],
         " was not found. Install NVIDIA's package for it, or add its folder to LD_LIBRARY_PATH.");
  }
  const std::lock_guard lock(registry_mutex());
  if (!functions_) functions_ = new Functions(found);
  return *functions_;
}

bool HandleLibrary::is_too_new_for(const cu::Api& api) const {
  int version = 0;
  api.DriverGetVersion(&version);
  return version < recipe.first_needs && dlopen(recipe.files[0], RTLD_LAZY | RTLD_NOLOAD);
}

void* HandleLibrary::create(Gpu& gpu) {
  void* handle = nullptr;
  const int status = functions().create(&handle);
  const int index = gpu.context.index;
  if (!has_started_on_[index]) {
    close_driver_at_exit();  // The library may just have added exit handlers of its own.
    if (status == 0) has_started_on_[index] = true;
  }
  if (status == 0) return handle;
  std::size_t free = 0, total = 0;
  gpu.context.check(gpu.context.api.MemGetInfo(&free, &total), "cuMemGetInfo");
  if (std::ranges::count(recipe.no_memory, status) || free < std::min(kNearlyFull, total / 8)) {
    fail(OAKUM_OUT_OF_MEMORY, index, "Cannot make a ", recipe.name, " handle on ", device_name(index),
         ": only ", format_size(free), " of ", format_size(total), " is free. Free some memory first.");
  }
  if (is_too_new_for(gpu.context.api)) {
    fail(OAKUM_UNAVAILABLE, index, "Cannot make a ", recipe.name, " handle: ", recipe.files[0],
         " needs a driver for CUDA ", recipe.first_needs / 1000,
         ". Update the driver, or install the library for CUDA 12 in its place.");
  }
  fail(OAKUM_DRIVER_ERROR, index, recipe.create, " failed on ", device_name(index), " with status ", status,
       ".");
}

HandleShelf::Loan HandleLibrary::borrow(Gpu& gpu, void* stream) {
  const Context::Scope scope(gpu.context);
  const Functions& calls = functions();
  // It also refuses another GPU's stream, which would only fail much later.
  if (const GraphGone graph = gpu.captures.identify(static_cast<cu::Stream>(stream)).graph) {
    const std::lock_guard lock(registry_mutex());
    if (!is_in_a_graph() || graphs_.back() != graph) graphs_.push_back(graph);
  }
  std::optional<HandleShelf::Loan> loan = shelf.lend(gpu.context.index);
  shelf.take_dead();
  if (!loan) loan = shelf.lend_new(gpu.context.index, create(gpu));

  int status = calls.set_stream ? calls.set_stream(loan->handle, stream) : 0;
  for (int at = 0; at < kMostModes && status == 0; ++at) {
    if (calls.set_mode[at]) status = calls.set_mode[at](loan->handle, recipe.modes[at].initial);
  }
  if (status == 0) return *loan;
  shelf.give_back(loan->serial);
  fail(OAKUM_DRIVER_ERROR, gpu.context.index, "Binding a ", recipe.name, " handle to its stream failed on ",
       device_name(gpu.context.index), " with status ", status, ".");
}

bool HandleLibrary::is_in_a_graph() {
  const std::lock_guard lock(registry_mutex());
  std::erase_if(graphs_, [](const GraphGone& gone) -> bool { return *gone; });
  return !graphs_.empty();
}

bool HandleLibrary::any_idle(const Gpu& gpu) {
  return std::ranges::any_of(libraries(), [&](auto* library) {
    return !library->recipe.leaks && library->shelf.has_idle(gpu.context.index);
  });
}

bool HandleLibrary::destroy_idle(Gpu& gpu, bool even_if_they_leak) {
  bool any = false;
  for (HandleLibrary* library : libraries()) {
    if (library->recipe.leaks && !even_if_they_leak) continue;
    if (!library->shelf.has_idle(gpu.context.index) || library->is_in_a_graph()) continue;
    const Context::Scope scope(gpu.context);
    if (!gpu.timeline.can_wait()) break;
    const std::vector<void*> handles = library->shelf.take_idle(gpu.context.index);
    // Their last borrowers' work may still be using their workspaces.
    if (!gpu.timeline.wait(gpu.timeline.now())) {
      library->shelf.put_back(gpu.context.index, handles);
      break;
    }
    for (void* handle : handles) library->functions().destroy(handle);
    any |= !handles.empty();
  }
  return any;
}

}  // namespace oakum
