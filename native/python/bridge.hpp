// What the bindings share: the GIL, errors, and the arguments that name devices and streams.
#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

#include "core/error.hpp"
#include "core/on_exit.hpp"

namespace oakum::python {

namespace nb = nanobind;

// Once the interpreter is finalizing, it ends a daemon thread that asks for the GIL by unwinding its stack.
// That would abort the process at the first C++ handler, so such a thread stays here until the exit instead.
template <typename Function>
[[gnu::noinline]] PyObject* or_park(Function function) {
  bool returned = false;
  const OnExit park([&] {
    while (!returned) pause();
  });
  PyObject* result = function();
  returned = true;
  return result;
}

template <typename Function>
auto without_gil(Function function) {
  PyThreadState* state = PyEval_SaveThread();
  const OnExit take_gil([&] {
    or_park([&] {
      PyEval_RestoreThread(state);
      return nullptr;
    });
  });
  return function();
}

// Takes the new reference that a function of Python's C interface returns, which may run any Python code.
template <typename Function>
nb::object run_python(Function function) {
  PyObject* result = or_park(function);
  if (!result) throw nb::python_error();
  return nb::steal(result);
}

inline nb::object call(nb::handle function, nb::handle argument = {}) {
  return run_python([&] { return PyObject_CallFunctionObjArgs(function.ptr(), argument.ptr(), nullptr); });
}

// Messages quote what users typed, which need not be valid text.
nb::str to_text(std::string_view text);
void set_python_error(const Error& error);
// Inside a handler, in code that nanobind does not wrap.
void set_python_error_from_exception();

void connect_devices(nb::object choice, nb::object resolve, nb::object device_at);
// Null or None is the current device.
int device_index(PyObject* spec);
nb::object device_at(int index);
void* stream_handle(nb::handle stream);
// A whole number of bytes, or text with a unit.
std::size_t size_argument(const char* name, nb::handle value);

void bind_buffer(nb::module_& module);
void bind_front(nb::module_& module);
void bind_neighbours(nb::module_& module);
void bind_handles(nb::module_& module);
// Those of every HandlePool.
void destroy_idle_user_handles(int device);

// For a function that may be slow.
template <typename Result, typename... Arguments>
auto releasing_gil(Result (*function)(Arguments...)) {
  return [function](Arguments... arguments) { return without_gil([&] { return function(arguments...); }); };
}

}  // namespace oakum::python
