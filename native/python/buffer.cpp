#include "python/buffer.hpp"

#include <bitset>
#include <cstring>

#include "api/thread_device.hpp"
#include "core/text.hpp"
#include "sharing/copy.hpp"

namespace oakum::python {
namespace {

using namespace nb::literals;

nb::handle buffer_type;

PyObject* new_buffer(Pool& pool, std::size_t size, void* stream) {
  nb::object self = nb::inst_alloc(buffer_type);
  oakum_block block;
  if (!pool.try_allocate(block, size, stream))
    block = without_gil([&] { return pool.allocate(size, stream); });
  new (nb::inst_ptr<Buffer>(self)) Buffer(block, size, pool, stream);
  nb::inst_mark_ready(self);
  return self.release().ptr();
}

Pool& pool_at(int device) {
  Pool* pool = existing_pool(device);
  return pool ? *pool : *without_gil([&] { return &pool_of(device); });
}

// Pinning needs a context. With no GPU there is nothing to pin for, and ordinary memory does the same job.
Pool& pinned_pool_for(int device) {
  if (device == OAKUM_CPU) device = device_index(nullptr);
  if (device == OAKUM_CPU) device = without_gil(settled_default_device);
  return device < 0 ? pool_at(OAKUM_CPU) : *without_gil([&] { return &pinned_pool_of(device); });
}

// A framework enables peer access by itself, and that does not reach the pool's pages. So the GPUs on which
// it allocates may all use each other's.
std::bitset<kMaxGpus> framework_gpus;

void connect_peers(int index, std::bitset<kMaxGpus> others) {
  for (int other = 0; other < kMaxGpus; ++other) {
    if (!others[other]) continue;
    memory_of(index).add_peer(other);
    memory_of(other).add_peer(index);
  }
}

std::size_t size_of(PyObject* value) {
  if (PyLong_CheckExact(value)) [[likely]] {
    if (const Py_ssize_t size = PyLong_AsSsize_t(value); size >= 0) return size;
    PyErr_Clear();
  }
  return size_argument("size", value);
}

// Written against Python's C interface, since nanobind's keyword handling would cost more than the pool does.
PyObject* allocate(PyObject*, PyObject* const* values, Py_ssize_t positional, PyObject* keywords) {
  constexpr const char* kNames[] = {"size", "device", "stream", "pinned"};
  PyObject* given[4] = {};
  auto& [size, device, stream, pinned] = given;
  if (positional > 2)
    return PyErr_Format(PyExc_TypeError, "allocate() takes stream and pinned only by name.");
  std::copy_n(values, positional, given);
  for (Py_ssize_t at = 0; keywords && at < PyTuple_GET_SIZE(keywords); ++at) {
    PyObject* keyword = PyTuple_GET_ITEM(keywords, at);
    const auto* name = std::ranges::find_if(
        kNames, [&](const char* known) { return PyUnicode_CompareWithASCIIString(keyword, known) == 0; });
    if (name == std::end(kNames) || given[name - kNames]) {
      return PyErr_Format(PyExc_TypeError, "allocate() got an unexpected or repeated argument %R.", keyword);
    }
    given[name - kNames] = values[positional + at];
  }
  if (!size) return PyErr_Format(PyExc_TypeError, "allocate() needs a size.");

  try {
    const std::size_t bytes = size_of(size);
    const int index = device_index(device);
    const int pin = pinned ? PyObject_IsTrue(pinned) : 0;
    if (pin < 0) return nullptr;
    return new_buffer(pin ? pinned_pool_for(index) : pool_at(index), bytes,
                      stream ? stream_handle(stream) : nullptr);
  } catch (const std::exception&) {
    set_python_error_from_exception();
    return nullptr;
  }
}

PyMethodDef allocate_definition = {
    "allocate", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(allocate)),
    METH_FASTCALL | METH_KEYWORDS,
    "allocate(size, device=None, *, stream=None, pinned=False)\n--\n\n"
    "A Buffer of `size` bytes from the device's pool, freed when the last reference to it goes::\n\n"
    "    scratch = oakum.allocate(\"64MiB\", stream=stream)\n\n"
    "Its contents are arbitrary. It is ready for work on `stream`, by default CUDA's legacy stream; name "
    "any\n"
    "other stream that uses it to record_stream(). With `pinned` it is page-locked host memory, for fast\n"
    "copies to and from that GPU."};

Range checked_range(const Buffer& buffer, nb::handle offset_argument, std::optional<std::size_t> size) {
  const std::size_t offset = size_argument("offset", offset_argument);
  buffer.require_live();
  if (offset > buffer.size || size.value_or(0) > buffer.size - offset) {
    refuse(size.value_or(0), " bytes at offset ", offset, " do not fit in a buffer of ", buffer.size,
           " bytes.");
  }
  return {reinterpret_cast<std::uintptr_t>(buffer.block.ptr) + offset, size.value_or(buffer.size - offset)};
}

// The copy follows all queued work that may touch the buffer, and has finished when this returns.
void copy(Buffer& buffer, Range range, void* host, bool inwards) {
  if (range.size == 0) return;
  buffer.add_view();
  const OnExit done([&] { buffer.drop_view(); });
  without_gil([&] {
    Gpu* gpu = buffer.pool.gpu;
    if (gpu && !Pool::check_usable(buffer.block))
      gpu->finish_work(inwards ? "write a buffer" : "read a buffer");
    if (!buffer.on_gpu()) {
      void* own = reinterpret_cast<void*>(range.address);
      return void(std::memmove(inwards ? own : host, inwards ? host : own, range.size));
    }
    Context& context = gpu->context;
    const Context::Scope scope(context);
    if (!gpu->timeline.can_wait()) gpu->finish_work(inwards ? "write a buffer" : "read a buffer");
    if (!inwards)
      return context.check(context.api.MemcpyDtoH(host, range.address, range.size), "cuMemcpyDtoH");
    context.check(context.api.MemcpyHtoD(range.address, host, range.size), "cuMemcpyHtoD");
    context.check(context.api.StreamSynchronize(nullptr), "cuStreamSynchronize");  // It returns once staged.
  });
}

void write(Buffer& buffer, nb::handle data, nb::handle offset) {
  const nb::object bytes =
      run_python([&] { return PyMemoryView_GetContiguous(data.ptr(), PyBUF_READ, 'C'); });
  const Py_buffer* view = PyMemoryView_GET_BUFFER(bytes.ptr());
  copy(buffer, checked_range(buffer, offset, view->len), view->buf, true);
}

nb::object read(Buffer& buffer, nb::handle size, nb::handle offset) {
  const Range range = checked_range(
      buffer, offset, size.is_none() ? std::nullopt : std::optional(size_argument("size", size)));
  nb::object bytes =
      run_python([&] { return PyBytes_FromStringAndSize(nullptr, static_cast<Py_ssize_t>(range.size)); });
  copy(buffer, range, PyBytes_AS_STRING(bytes.ptr()), false);
  return bytes;
}

void record_stream(Buffer& buffer, nb::handle stream) {
  void* handle = stream_handle(stream);
  buffer.require_live();
  if (buffer.size != 0) without_gil([&, block = buffer.block] { Pool::record_stream(block, handle); });
}

void free_now(Buffer& buffer) {
  if (std::exchange(buffer.freed, true)) refuse("This buffer has already been freed.");
  if (buffer.views == 0) buffer.release();
}

std::uintptr_t address(const Buffer& buffer) {
  buffer.require_live();
  return reinterpret_cast<std::uintptr_t>(buffer.block.ptr);
}

bool is_pinned(const Buffer& buffer) { return buffer.pool.gpu && !buffer.on_gpu(); }

nb::str describe(const Buffer& buffer) {
  return to_text(join("<oakum.Buffer of ", format_size(buffer.size), " on ", device_name(buffer.pool.device),
                      is_pinned(buffer) ? ", pinned" : "", buffer.freed ? ", freed>" : ">"));
}

}  // namespace

nb::object copy_of(Buffer& buffer, bool on_host) {
  buffer.require_live();
  buffer.add_view();
  const OnExit done([&] { buffer.drop_view(); });
  nb::object made = nb::steal(new_buffer(on_host ? pool_at(OAKUM_CPU) : buffer.pool, buffer.size, nullptr));
  const Buffer& twin = *nb::inst_ptr<Buffer>(made);
  const auto place = [](const Buffer& each) {
    return Place{each.pool.device, reinterpret_cast<std::uintptr_t>(each.block.ptr)};
  };
  without_gil([&] {
    if (Gpu* gpu = buffer.size ? buffer.pool.gpu : nullptr) {
      Pool::check_usable(buffer.block);
      gpu->finish_work("copy a buffer");
    }
    copy_bytes(place(twin), place(buffer), buffer.size);
  });
  return made;
}

void bind_buffer(nb::module_& module) {
  static PyType_Slot slots[] = {{Py_bf_getbuffer, reinterpret_cast<void*>(get_host_view)},
                                {Py_bf_releasebuffer, reinterpret_cast<void*>(release_host_view)},
                                {0, nullptr}};
  nb::class_<Buffer> type(
      module, "Buffer", nb::type_slots(slots), nb::is_final(),
      "Memory from allocate(). Array libraries see it, without a copy, as a row of bytes.");
  type.def_prop_ro("ptr", address, "Its address.")
      .def_ro("size", &Buffer::size, "The bytes that were asked for.")
      .def_prop_ro("device", [](const Buffer& buffer) { return device_at(buffer.pool.device); })
      .def_prop_ro("pinned", is_pinned)
      .def("free", free_now, "Gives the memory back now, or once other libraries' views of it have gone.")
      .def("record_stream", record_stream, "stream"_a.none(),
           "Declares that `stream` uses it too, so that its reuse waits for that work.")
      .def("write", write, "data"_a, "offset"_a = 0,
           "Copies in bytes or a host array, after the queued work.")
      .def("read", read, "size"_a = nb::none(), "offset"_a = 0, "Copies out bytes, after the queued work.")
      .def("__repr__", describe);
  bind_exchange(type);
  buffer_type = type.inc_ref();

  module.attr("allocate") =
      nb::steal(PyCFunction_NewEx(&allocate_definition, nullptr, nb::str("oakum").ptr()));
  module.def("allocate_at", [](std::size_t size, int index, std::uintptr_t stream) {
    if (index != OAKUM_CPU && !framework_gpus.test(index)) {
      const auto others = framework_gpus;
      framework_gpus.set(index);
      without_gil([&] { connect_peers(index, others); });
    }
    return nb::steal(new_buffer(pool_at(index), size, reinterpret_cast<void*>(stream)));
  });
}

}  // namespace oakum::python
