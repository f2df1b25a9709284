// Python's side of the handle pools. A user's handles are any objects, made and destroyed by their functions.
#include <nanobind/stl/string.h>

#include <set>
#include <utility>

#include "api/pools.hpp"
#include "api/thread_device.hpp"
#include "python/bridge.hpp"

namespace oakum::python {
namespace {

class UserPool;
std::set<UserPool*>& user_pools = *new std::set<UserPool*>;  // Guarded by the GIL.

std::vector<nb::object>& orphans = *new std::vector<nb::object>;

struct Loan {
  Loan(HandleShelf& shelf_, std::uint64_t serial_, nb::object value_, nb::object owner_)
      : shelf(shelf_), serial(serial_), value(value_), owner(owner_) {}
  Loan(const Loan&) = delete;
  ~Loan() {
    if (serial) give_back();
  }

  void give_back() { shelf.give_back(std::exchange(serial, 0)); }

  HandleShelf& shelf;
  std::uint64_t serial;
  nb::object value, owner;
};

// Makes the device this thread's, so that a user's function acts on it.
template <typename Function>
auto on_device(int device, Function function) {
  const Binding earlier = without_gil([&] { return bind_thread(device); });
  const OnExit restore([&] { restore_thread(earlier, true); });
  return function();
}

// The shelf owns one reference to each handle.
class UserPool {
 public:
  UserPool(nb::object create_, nb::object destroy_) : create(create_), destroy(destroy_) {
    user_pools.insert(this);
  }
  ~UserPool() { user_pools.erase(this); }

  Loan* borrow(int device) {
    const HandleShelf::Loan loan = on_device(device, [&] {
      if (Gpu* gpu = Gpu::if_known(device)) gpu->context.throw_if_lost();
      const auto idle = shelf_.lend(device);
      return idle ? *idle : shelf_.lend_new(device, call(create, nb::int_(device)).release().ptr());
    });
    // Those of an old context are leaked, since even their own finalizers might call into it.
    shelf_.take_dead();
    return new Loan(shelf_, loan.serial, nb::borrow(static_cast<PyObject*>(loan.handle)), nb::find(this));
  }

  void destroy_idle(int device) {
    if (!shelf_.has_idle(device)) return;
    Gpu* gpu = Gpu::if_known(device);
    const auto may_destroy = [&] {
      if (driver_is_closed() || gpu->context.fault()) return false;
      const Context::Scope scope(gpu->context);
      return gpu->timeline.can_wait();
    };
    if (gpu && !without_gil(may_destroy)) return;
    on_device(device, [&] {
      const std::vector<void*> handles = shelf_.take_idle(device);
      try {
        if (gpu) without_gil([&] { gpu->finish_work("destroy handles"); });
      } catch (const Error&) {
        return shelf_.put_back(device, handles);
      }
      for (void* handle : handles) {
        try {
          call(destroy, nb::steal(static_cast<PyObject*>(handle)));
        } catch (nb::python_error& error) {
          error.discard_as_unraisable(destroy);  // The rest must still go.
        }
      }
    });
  }

  // During a capture it cannot, and then lives on until the next time that caches are emptied.
  void close() {
    for (const int device : shelf_.devices_with_idle()) destroy_idle(device);
    if (!is_empty()) orphans.push_back(nb::find(this));
  }

  bool is_empty() const { return shelf_.devices_with_idle().empty(); }

  nb::object create, destroy;

 private:
  HandleShelf shelf_;
};

// The functions are often methods of the object that owns the pool.
int visit_functions(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  if (!nb::inst_ready(self)) return 0;
  Py_VISIT(nb::inst_ptr<UserPool>(self)->create.ptr());
  Py_VISIT(nb::inst_ptr<UserPool>(self)->destroy.ptr());
  return 0;
}

Loan* borrow_from_library(const std::string& name, int device, nb::handle stream) {
  HandleLibrary& library = HandleLibrary::named(name);
  void* handle = stream_handle(stream);
  const HandleShelf::Loan loan = without_gil([&] { return borrow_handle(library, device, handle); });
  return new Loan(library.shelf, loan.serial, nb::int_(reinterpret_cast<std::uintptr_t>(loan.handle)), {});
}

}  // namespace

void destroy_idle_user_handles(int device) {
  std::vector<nb::object> pools;  // A user's function may make or drop pools.
  for (UserPool* pool : user_pools) {
    if (nb::object found = nb::find(pool)) pools.push_back(found);
  }
  for (const nb::object& pool : pools) nb::inst_ptr<UserPool>(pool)->destroy_idle(device);
  // `pools` still holds them, so no finalizer runs in the middle of this.
  std::erase_if(orphans, [](nb::handle pool) { return nb::inst_ptr<UserPool>(pool)->is_empty(); });
}

void bind_handles(nb::module_& module) {
  using namespace nb::literals;
  static PyType_Slot slots[] = {{Py_tp_traverse, reinterpret_cast<void*>(visit_functions)}, {0, nullptr}};
  nb::class_<Loan>(module, "Loan", nb::is_final())
      .def_ro("value", &Loan::value)
      .def("give_back", &Loan::give_back);
  nb::class_<UserPool>(module, "HandlePool", nb::type_slots(slots), nb::is_final())
      .def(nb::init<nb::object, nb::object>(), "create"_a, "destroy"_a)
      .def("borrow", &UserPool::borrow, "index"_a)
      .def("close", &UserPool::close);
  module.def(
      "library_loaded", [](const std::string& name) { return HandleLibrary::named(name).is_loaded(); },
      "library"_a);
  module.def("borrow_handle", borrow_from_library, "library"_a, "index"_a, "stream"_a.none());
}

}  // namespace oakum::python
