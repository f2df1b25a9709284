// Lends a Buffer to other libraries: by the buffer protocol, the CUDA array interface and DLPack.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>

#include "core/text.hpp"
#include "python/buffer.hpp"

namespace oakum::python {
namespace {

using namespace nb::literals;
using Pair = std::pair<int, int>;

constexpr int kDlpackCpu = 1, kDlpackCuda = 2;
constexpr Pair kDlpackHost{kDlpackCpu, 0};
constexpr std::uint64_t kDlpackIsCopied = 2;

// DLPack's binary layouts, for a row of bytes.
struct Row {
  void* data;
  std::int32_t device_type, device_index, dimensions = 1;
  std::uint8_t type_code = 1, bits = 8;
  std::uint16_t lanes = 1;
  std::int64_t *shape, *strides;
  std::uint64_t offset = 0;
};

struct Unversioned {
  static constexpr const char* kName = "dltensor";
  Row row;
  void* owner;
  void (*deleter)(Unversioned*);
};

struct Versioned {
  static constexpr const char* kName = "dltensor_versioned";
  std::uint32_t major = 1, minor = 0;
  void* owner;
  void (*deleter)(Versioned*);
  std::uint64_t flags = 0;
  Row row;
};

template <typename Tensor>
struct Export : Tensor {
  std::int64_t length, stride = 1;
};

// Consumers call this from any thread, with or without the GIL, and even after the interpreter has gone.
template <typename Tensor>
void delete_export(Tensor* tensor) {
  const std::unique_ptr<Export<Tensor>> whole(static_cast<Export<Tensor>*>(tensor));
  if (!Py_IsInitialized()) return;
  or_park([owner = static_cast<PyObject*>(tensor->owner)] {
    const PyGILState_STATE state = PyGILState_Ensure();
    nb::inst_ptr<Buffer>(owner)->drop_view();
    Py_DECREF(owner);
    PyGILState_Release(state);
    return nullptr;
  });
}

Pair dlpack_device(const Buffer& buffer) {
  return buffer.on_gpu() ? Pair{kDlpackCuda, buffer.pool.device} : kDlpackHost;
}

template <typename Tensor>
nb::object make_capsule(nb::handle self, bool is_copy) {
  Buffer& buffer = *nb::inst_ptr<Buffer>(self);
  auto whole = std::make_unique<Export<Tensor>>();
  if constexpr (std::is_same_v<Tensor, Versioned>) whole->flags = is_copy ? kDlpackIsCopied : 0;
  whole->length = static_cast<std::int64_t>(buffer.size);
  whole->row.data = buffer.block.ptr;
  std::tie(whole->row.device_type, whole->row.device_index) = dlpack_device(buffer);
  whole->row.shape = &whole->length;
  whole->row.strides = &whole->stride;
  whole->deleter = delete_export<Tensor>;
  nb::object capsule = run_python([&] {
    return PyCapsule_New(static_cast<Tensor*>(whole.get()), Tensor::kName, [](PyObject* unused) {
      // A consumer renames the capsule, and then calls the deleter itself.
      if (!PyCapsule_IsValid(unused, Tensor::kName)) return;
      delete_export(static_cast<Tensor*>(PyCapsule_GetPointer(unused, Tensor::kName)));
    });
  });
  whole.release()->owner = self.inc_ref().ptr();
  buffer.add_view();
  return capsule;
}

// We cannot know which streams a view will use, so from now on the buffer's reuse waits for them all.
// `order` makes the view's work follow what may be queued on the memory, by its last owner too.
template <typename Order>
void share(Buffer& buffer, Order order) {
  buffer.require_live();
  if (!buffer.pool.gpu || buffer.size == 0) return;
  without_gil([&, block = buffer.block] {
    const Context::Scope scope(buffer.pool.gpu->context);
    Pool::share(block);
    // Inside this thread's own capture, order is the user's business.
    Gpu& gpu = *buffer.pool.gpu;
    if (buffer.on_gpu() && gpu.captures.in_progress() != Captures::Whose::kThisThreads) order(gpu);
  });
  buffer.require_live();
}

nb::object dlpack(nb::pointer_and_handle<Buffer> self, nb::handle stream, std::optional<Pair> max_version,
                  std::optional<Pair> dl_device, std::optional<bool> copy) {
  const bool moves = dl_device && dl_device != dlpack_device(*self.p);
  if (moves && dl_device != kDlpackHost)
    throw nb::buffer_error(
        "A Buffer is lent where it is, or copied to the CPU. Move the array that views it.");
  if (moves && copy == false)
    throw nb::buffer_error("A Buffer on a GPU only reaches the CPU as a copy, which copy=False forbids.");
  const bool is_copy = moves || copy == true;
  const nb::object lent = is_copy ? copy_of(*self.p, moves) : nb::borrow(self.h);
  Buffer& buffer = *nb::inst_ptr<Buffer>(lent);
  const bool unordered = !buffer.on_gpu() || stream.equal(nb::int_(-1));
  void* consumer = unordered ? nullptr : stream_handle(stream);
  share(buffer, [&](Gpu& gpu) {
    if (unordered || (is_legacy(consumer) && is_legacy(buffer.stream))) return;
    if (!gpu.timeline.put_behind_everything(static_cast<cu::Stream>(consumer)))
      gpu.finish_work("lend a buffer");
  });
  return max_version && max_version->first >= 1 ? make_capsule<Versioned>(lent, is_copy)
                                                : make_capsule<Unversioned>(lent, is_copy);
}

nb::dict cuda_array_interface(Buffer& buffer) {
  if (!buffer.on_gpu()) throw nb::attribute_error("A buffer on the CPU has no __cuda_array_interface__.");
  // Any other stream may be destroyed before the view is, so we wait for it rather than name it.
  const bool names_stream = is_legacy(buffer.stream);
  share(buffer, [&](Gpu& gpu) {
    if (!names_stream) gpu.finish_work("lend a buffer");
  });
  if (!std::exchange(buffer.has_silent_view, true)) buffer.add_view();
  nb::dict description;
  description["version"] = 3;
  description["shape"] = nb::make_tuple(buffer.size);
  description["strides"] = nb::none();
  description["typestr"] = "|u1";
  description["data"] = nb::make_tuple(reinterpret_cast<std::uintptr_t>(buffer.block.ptr), false);
  description["stream"] = names_stream ? std::optional(cu::kStreamLegacy) : std::nullopt;
  return description;
}

}  // namespace

int get_host_view(PyObject* self, Py_buffer* view, int flags) {
  static char nothing;
  Buffer& buffer = *nb::inst_ptr<Buffer>(self);
  view->obj = nullptr;
  try {
    if (!nb::inst_ready(self)) throw nb::type_error("A Buffer comes from oakum.allocate().");
    if (buffer.on_gpu()) {
      throw nb::buffer_error(
          join("The host cannot view memory on ", device_name(buffer.pool.device), ". Use read().").c_str());
    }
    share(buffer, [](Gpu&) {});
  } catch (const std::exception&) {
    set_python_error_from_exception();
    return -1;
  }
  buffer.add_view();
  return PyBuffer_FillInfo(view, self, buffer.size ? buffer.block.ptr : &nothing,
                           static_cast<Py_ssize_t>(buffer.size), 0, flags);
}

void release_host_view(PyObject* self, Py_buffer*) { nb::inst_ptr<Buffer>(self)->drop_view(); }

void bind_exchange(nb::class_<Buffer>& type) {
  type.def_prop_ro("__cuda_array_interface__", cuda_array_interface)
      .def("__dlpack_device__", dlpack_device)
      .def("__dlpack__", dlpack, nb::kw_only(), "stream"_a = nb::none(), "max_version"_a = nb::none(),
           "dl_device"_a = nb::none(), "copy"_a = nb::none());
}

}  // namespace oakum::python
