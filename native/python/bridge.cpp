#include "python/bridge.hpp"

#include <nanobind/stl/string.h>

#include <vector>

#include "api/thread_device.hpp"
#include "core/text.hpp"

namespace oakum::python {
namespace {

// Leaked, like everything that would otherwise be destroyed after the interpreter.
struct Devices {
  nb::object choice, resolve, device_at;
  std::vector<std::pair<nb::object, int>> resolved;
}* devices = nullptr;

Devices& connected() {
  if (!devices) fail(OAKUM_UNAVAILABLE, kNoParticularDevice, "Import oakum before using its native core.");
  return *devices;
}

const char* class_name(oakum_status status) {
  switch (status) {
    case OAKUM_OUT_OF_MEMORY:
      return "OutOfMemory";
    case OAKUM_TOO_LARGE:
      return "TooLarge";
    case OAKUM_NO_DEVICE:
      return "NoDevice";
    case OAKUM_CONTEXT_LOST:
      return "ContextLost";
    case OAKUM_IN_USE:
      return "InUse";
    case OAKUM_UNAVAILABLE:
      return "Unavailable";
    default:
      return "OakumError";
  }
}

bool is_integer(nb::handle value) { return PyIndex_Check(value.ptr()) && !PyBool_Check(value.ptr()); }

std::string shown(nb::handle value) {
  return nb::cast<std::string>(run_python([&] { return PyObject_ASCII(value.ptr()); }));
}

nb::object attribute(nb::handle owner, const char* name) {
  PyObject* found = or_park([&] { return PyObject_GetAttrString(owner.ptr(), name); });
  if (!found && !PyErr_ExceptionMatches(PyExc_AttributeError)) throw nb::python_error();
  PyErr_Clear();
  return nb::steal(found);
}

// Null if it is no stream.
nb::object stream_number(nb::handle stream) {
  if (is_integer(stream)) return nb::borrow(stream);
  if (nb::object protocol = attribute(stream, "__cuda_stream__")) {
    return (PyCallable_Check(protocol.ptr()) ? call(protocol) : protocol)[1];
  }
  // Older libraries have no protocol. Buffers and events have these names too, and would crash the driver.
  if (tidied(nb::type_name(stream.type()).c_str()).find("stream") == std::string::npos) return {};
  for (const char* name : {"cuda_stream", "ptr", "handle", "value"}) {
    nb::object inner = attribute(stream, name);
    if (!inner) continue;
    if (nb::object pointer = attribute(inner, "value")) inner = pointer;
    if (inner.is_none()) return nb::int_(0);
    return is_integer(inner) || attribute(inner, "getPtr") ? nb::int_(inner) : nb::object();
  }
  return attribute(stream, "getPtr") ? nb::int_(stream) : nb::object();  // NVIDIA's own bindings.
}

}  // namespace

nb::str to_text(std::string_view text) {
  return nb::steal<nb::str>(
      PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), "replace"));
}

void set_python_error(const Error& error) {
  const nb::str message = to_text(error.what());
  if (error.status == OAKUM_INVALID) return PyErr_SetObject(PyExc_ValueError, message.ptr());
  try {
    const nb::object errors = run_python([] { return PyImport_ImportModule("oakum.core.errors"); });
    const nb::object kind = errors.attr(class_name(error.status));
    const nb::object raised = call(kind, message);
    if (error.device != kNoParticularDevice) raised.attr("device") = device_name(error.device);
    PyErr_SetObject(kind.ptr(), raised.ptr());
  } catch (nb::python_error& failure) {
    failure.restore();
  }
}

void set_python_error_from_exception() {
  try {
    throw;
  } catch (nb::python_error& error) {
    error.restore();
  } catch (const nb::builtin_exception& error) {
    PyErr_SetString(error.type() == nb::exception_type::buffer_error ? PyExc_BufferError : PyExc_TypeError,
                    error.what());
  } catch (const Error& error) {
    set_python_error(error);
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
}

void connect_devices(nb::object choice, nb::object resolve, nb::object device_at) {
  devices = new Devices{choice, resolve, device_at, {}};
}

nb::object device_at(int index) { return call(connected().device_at, nb::int_(index)); }

int device_index(PyObject* spec) {
  Devices& known = connected();
  nb::object named = nb::borrow(spec);
  if (!spec || spec == Py_None) {
    PyObject* chosen = nullptr;
    if (PyContextVar_Get(known.choice.ptr(), nullptr, &chosen) != 0) throw nb::python_error();
    named = chosen ? nb::steal(chosen) : nb::none();
    if (const int index = default_device(); named.is_none() && index != kUnchosen) return index;
  }
  for (const auto& [device, index] : known.resolved) {
    if (device.is(named)) return index;
  }
  const int index = nb::cast<int>(call(known.resolve, named));
  if (device_at(index).is(named)) known.resolved.emplace_back(named, index);
  return index;
}

void* stream_handle(nb::handle stream) {
  if (!stream || stream.is_none()) return nullptr;
  const nb::object raw = stream_number(stream);
  if (!raw)
    throw nb::type_error(
        join("stream must be a CUDA stream or its handle, not ", shown(stream), ".").c_str());
  const nb::object number = run_python([&] { return PyNumber_Index(raw.ptr()); });
  const long long handle = PyLong_AsLongLong(number.ptr());
  PyErr_Clear();
  // The driver would crash on these, and a stream's index or id is an easy thing to pass by mistake.
  if (handle < 0 || (handle > 2 && (handle < 65536 || handle % 8 != 0))) {
    refuse("stream is ", shown(number), ", which is not the handle of a CUDA stream.");
  }
  return reinterpret_cast<void*>(handle);
}

std::size_t size_argument(const char* name, nb::handle value) {
  if (PyUnicode_Check(value.ptr())) return parse_size(name, nb::cast<std::string>(value));
  if (PyFloat_Check(value.ptr())) return parse_size(name, nb::cast<std::string>(nb::str(nb::float_(value))));
  if (!is_integer(value)) {
    throw nb::type_error(
        join(name, " must be a number of bytes, or text such as \"4MiB\", not ", shown(value), ".").c_str());
  }
  return parse_size(name, shown(run_python([&] { return PyNumber_Index(value.ptr()); })));
}

}  // namespace oakum::python
