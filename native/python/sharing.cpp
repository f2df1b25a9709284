#include "python/sharing.hpp"

#include <nanobind/stl/string.h>
#include <unistd.h>

#include <atomic>
#include <memory>
#include <utility>

#include "api/host_copy.hpp"
#include "api/pools.hpp"
#include "sharing/copy.hpp"
#include "sharing/gpu_range.hpp"
#include "sharing/host_mapping.hpp"
#include "sharing/write_alarm.hpp"

namespace oakum::python {
namespace {

using namespace nb::literals;

// Copying so much takes less time than getting the GIL back from another thread.
constexpr std::size_t kQuickCopy = 64 << 10;

// One of the Python objects that keep a mapping alive.
struct Mapping {
  std::shared_ptr<const HostMapping> shared;
};

// Even a read-only mapping is offered as writable, since PyTorch has no read-only tensors and would warn.
int get_view(PyObject* self, Py_buffer* view, int flags) {
  if (!nb::inst_ready(self)) {
    view->obj = nullptr;
    PyErr_SetString(PyExc_BufferError, "This HostMapping maps nothing.");
    return -1;
  }
  const HostMapping& mapping = *nb::inst_ptr<Mapping>(self)->shared;
  return PyBuffer_FillInfo(view, self, mapping.start, static_cast<Py_ssize_t>(mapping.size), 0, flags);
}

void bind_host_mapping(nb::module_& module) {
  static const PyType_Slot slots[] = {{Py_bf_getbuffer, reinterpret_cast<void*>(get_view)}, {0, nullptr}};
  nb::class_<Mapping>(module, "HostMapping", nb::type_slots(slots), nb::is_weak_referenceable(),
                      nb::is_final())
      .def(
          "__init__",
          [](Mapping* self, int descriptor, std::size_t offset, std::size_t size, bool writable,
             bool is_private) {
            new (self) Mapping{std::make_shared<HostMapping>(descriptor, offset, size, writable, is_private)};
          },
          "descriptor"_a, "offset"_a, "size"_a, "writable"_a, "private"_a = false)
      .def_prop_ro("ptr",
                   [](const Mapping& self) { return reinterpret_cast<std::uintptr_t>(self.shared->start); })
      .def("erase", [](const Mapping& self) { without_gil([&] { self.shared->erase(); }); })
      .def_prop_ro("size", [](const Mapping& self) { return self.shared->size; })
      .def("make_private", [](const Mapping& self) { without_gil([&] { self.shared->make_private(); }); })
      .def("is_unwritten",
           [](const Mapping& self) { return without_gil([&] { return self.shared->is_unwritten(); }); })
      .def("alias", [](const Mapping& self) { return Mapping{self.shared}; })
      .def("prefault",
           [](const Mapping& self, std::size_t size) { without_gil([&] { self.shared->prefault(size); }); });
}

void bind_gpu_range(nb::module_& module) {
  // Its destructor may wait for the GPU, which must not happen under the GIL.
  struct Owner {
    ~Owner() {
      if (range->address()) without_gil([&] { range->close(); });
    }
    std::unique_ptr<GpuRange> range;
  };
  nb::class_<Owner>(module, "GpuRange", nb::is_final())
      .def(
          "__init__",
          [](Owner* self, int index, std::size_t size) {
            new (self) Owner{without_gil([&] { return std::make_unique<GpuRange>(index, size); })};
          },
          "index"_a, "size"_a)
      .def_prop_ro("ptr", [](const Owner& self) { return self.range->address(); })
      .def_prop_ro("mapped", [](const Owner& self) { return self.range->mapped(); })
      .def(
          "grow",
          [](Owner& self, std::size_t size, bool asks) {
            return without_gil([&] { return self.range->grow(size, asks); });
          },
          "size"_a, "asks"_a = true)
      .def("attach", [](Owner& self, int descriptor,
                        std::size_t size) { without_gil([&] { self.range->attach(descriptor, size); }); })
      .def("unmap", [](Owner& self) { without_gil([&] { self.range->unmap(); }); })
      .def("close", [](Owner& self) { without_gil([&] { self.range->close(); }); });
}

// Python would lose a Ctrl-C that landed in a __del__ of its own.
void bind_file(nb::module_& module) {
  struct File {
    ~File() {
      // The last descriptor of shared memory frees its pages, which may take a while.
      if (fd >= 0) without_gil([&] { ::close(fd); });
    }
    int fd;
  };
  nb::class_<File>(module, "File", nb::is_weak_referenceable(), nb::is_final())
      .def(nb::init<int>(), "fd"_a)
      .def_ro("fd", &File::fd)
      .def("detach", [](File& self) { return std::exchange(self.fd, -1); });
}

bool compare_exchange(std::uintptr_t address, std::int64_t expected, std::int64_t desired) {
  return std::atomic_ref(*reinterpret_cast<std::int64_t*>(address))
      .compare_exchange_strong(expected, desired);
}

std::uintptr_t address_of(nb::handle buffer) {
  Py_buffer view;
  if (PyObject_GetBuffer(buffer.ptr(), &view, PyBUF_SIMPLE) != 0) throw nb::python_error();
  const auto address = reinterpret_cast<std::uintptr_t>(view.buf);
  PyBuffer_Release(&view);
  return address;
}

}  // namespace

void bind_sharing(nb::module_& module) {
  bind_host_mapping(module);
  bind_gpu_range(module);
  bind_file(module);
  module.def("compare_exchange", compare_exchange);
  module.def("shareable_page", [](int index) { return without_gil([&] { return shareable_page(index); }); });
  module.def("copy_bytes",
             [](int to_device, std::uintptr_t to, int from_device, std::uintptr_t from, std::size_t size) {
               const auto copy = [&] { copy_bytes({to_device, to}, {from_device, from}, size); };
               const bool is_quick = to_device == OAKUM_CPU && from_device == OAKUM_CPU && size <= kQuickCopy;
               is_quick ? copy() : without_gil(copy);
             });
  module.def(
      "transfer",
      [](int index, std::uintptr_t on_gpu, std::uintptr_t on_host, std::size_t size, bool to_host) {
        without_gil([&] {
          transfer(pinned_pool_of(index), {on_gpu, size}, reinterpret_cast<std::byte*>(on_host), to_host);
        });
      },
      "index"_a, "on_gpu"_a, "on_host"_a, "size"_a, "to_host"_a);
  module.def("address_of", address_of);
  module.def("announce_writes", announce_writes);
}

}  // namespace oakum::python
