"""How each framework's arrays are pickled for another process: on the host, compact, and copied once.

An array's bytes stay out of the pickle. ``carry(size, write)`` gives what stands in for them, and calls
``write(memory)`` once it has a place for them. The receiver gets either a writable ``memoryview``, on which
it may build the array, or bytes that it must copy.
"""

import pickle
import sys
from collections.abc import Callable
from typing import Any

from oakum._native import CPU, address_of, copy_bytes, synchronize
from oakum.frameworks.cupy import CUPY
from oakum.frameworks.jax import JAX
from oakum.frameworks.numpy import NUMPY
from oakum.frameworks.torch import TORCH

Write = Callable[[memoryview], object]
Carry = Callable[[int, Write], object]

_LARGEST_ROW = 16 << 10
_SHARED_DTYPES = ("float32", "float16", "float64", "int64", "int32", "int16", "int8", "uint8", "bool")


def reduce_array(value: Any, carry: Carry, reply: bool) -> Any:
    """What ``__reduce__`` would return, or None to leave ``value`` to its own way of pickling."""
    if NUMPY.loaded() and type(value) is NUMPY.module.ndarray:
        return _reduce_numpy(value, carry)
    if TORCH.loaded() and TORCH.owns(value):
        return _reduce_tensor(value, carry, reply)
    if CUPY.loaded() and CUPY.owns(value):
        return _reduce_cupy(value, carry)
    if reply and JAX.loaded() and JAX.owns(value):  # Unpickling one would start JAX on the caller's GPU.
        return _reduce_numpy(NUMPY.load().asarray(value), carry)
    return None


class Row:
    """One small row of an array. It pickles as ``reduce_array`` would have it."""

    __slots__ = ("_data", "_form", "_rebuild", "_template")

    def __init__(
        self, data: bytearray, rebuild: Callable[..., Any], form: tuple[Any, ...], template: list[bytes]
    ) -> None:
        self._data, self._rebuild, self._form, self._template = data, rebuild, form, template

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return self._rebuild, (self._data, *self._form)

    def for_numpy(self) -> Any:
        """The same values, for a process that is not to import PyTorch."""
        if self._rebuild is _numpy_array:
            return self
        shape, _, dtype, _ = self._form
        if dtype in _SHARED_DTYPES:
            return Row(self._data, _numpy_array, (shape, dtype, "C"), [])
        return to_numpy(self._rebuild(self._data, *self._form))

    def pickled(self) -> bytes:
        """An array's rows share a template, since their pickles differ only in their own bytes."""
        if not self._template:
            whole, opening = pickle.dumps(self, 5), pickle.BYTEARRAY8 + len(self._data).to_bytes(8, "little")
            start = whole.index(opening + self._data) + len(opening)
            self._template += whole[:start], whole[start + len(self._data) :]
        return b"".join((self._template[0], self._data, self._template[1]))


def rows_to_send(array: Any) -> list[Any]:
    """The array's rows, after one copy to the host."""
    rebuild: Callable[..., Any]
    form: tuple[Any, ...]
    if TORCH.loaded() and TORCH.owns(array):
        torch, array = TORCH.module, array.detach().cpu()
        is_plain = type(array) is torch.Tensor and array.layout is torch.strided and not array.is_quantized
        if not (is_plain and 0 < array.nbytes <= _LARGEST_ROW * len(array)):
            return list(array)
        array = array.resolve_conj().resolve_neg().contiguous()
        dtype = str(array.dtype).removeprefix("torch.")
        rebuild, form, data = (
            _tensor,
            (tuple(array.shape[1:]), array.stride()[1:], dtype, False),
            bytearray(array.nbytes),
        )
        copy_bytes(CPU, address_of(data), CPU, array.data_ptr(), len(data))
    else:
        array = _on_host(array)
        is_plain = type(array) is NUMPY.module.ndarray and array.ndim > 1 and not array.dtype.hasobject
        if not (is_plain and 0 < array.nbytes <= _LARGEST_ROW * len(array)):
            return list(array)
        rebuild, form, data = (
            _numpy_array,
            (array.shape[1:], _short_name(array.dtype), "C"),
            bytearray(array.tobytes()),
        )
    size, template = len(data) // len(array), list[bytes]()
    return [Row(data[at : at + size], rebuild, form, template) for at in range(0, len(data), size)]


def to_numpy(array: Any) -> Any:
    """A float that NumPy lacks, such as bfloat16, becomes float32."""
    if TORCH.loaded() and TORCH.owns(array):
        array = array.detach().cpu()
        is_rare = array.is_floating_point() and str(array.dtype).removeprefix("torch.") not in _SHARED_DTYPES
        return (array.float() if is_rare else array).numpy(force=True)
    array = _on_host(array)
    return array.astype("float32") if array.dtype.kind == "V" and "float" in array.dtype.name else array


def find_quick(module: str, name: str) -> Any:
    """For an unpickler: that function, if it only rebuilds an array and imports nothing. Otherwise None."""
    if module == __name__:
        adapter, rebuild = _REBUILDERS.get(name, (None, None))
        return rebuild if adapter and adapter.loaded() else None
    is_scalar = (
        module.partition(".")[0] == NUMPY.module_name and name in ("scalar", "dtype") and NUMPY.loaded()
    )
    return getattr(sys.modules.get(module), name, None) if is_scalar else None


def _on_host(array: Any) -> Any:
    if CUPY.loaded() and CUPY.owns(array):
        synchronize(CUPY.place_of(array))
        return array.get()
    return NUMPY.load().asanyarray(array)


def _short_name(dtype: Any) -> Any:
    """A dtype takes longer to pickle than a small array's bytes."""
    return dtype.char if dtype.isbuiltin == 1 else dtype


def _order(array: Any) -> str:
    return "F" if array.flags.f_contiguous and not array.flags.c_contiguous else "C"


def _reduce_numpy(array: Any, carry: Carry) -> Any:
    if array.dtype.hasobject or not array.dtype.itemsize:
        return None
    form = array.shape, _short_name(array.dtype), _order(array)

    def write(memory: memoryview) -> None:
        if array.flags.forc:
            copy_bytes(CPU, address_of(memory), CPU, array.ctypes.data, array.nbytes)
        else:
            _numpy_array(memory, *form)[...] = array

    return _numpy_array, (carry(array.nbytes, write), *form)


def _reduce_cupy(array: Any, carry: Carry) -> Any:
    def write(memory: memoryview) -> None:
        compact = array if array.flags.forc else array.copy(order="C")
        index = CUPY.place_of(compact)
        synchronize(index)
        copy_bytes(CPU, address_of(memory), index, compact.data.ptr, compact.nbytes)

    return _numpy_array, (carry(array.nbytes, write), array.shape, _short_name(array.dtype), _order(array))


def _is_lent(data: object) -> bool:
    return isinstance(data, memoryview) and not data.readonly


def _numpy_array(data: Any, shape: tuple[int, ...], dtype: Any, order: str) -> Any:
    numpy = NUMPY.load()
    if _is_lent(data):
        return numpy.ndarray(shape, dtype, data, order=order)
    if len(data) <= _LARGEST_ROW:  # Asking an array's address takes longer than such a copy.
        return numpy.ndarray(shape, dtype, data, order=order).copy(order)
    array = numpy.empty(shape, dtype, order)
    copy_bytes(CPU, array.ctypes.data, CPU, address_of(data), len(data))
    return array


def _reduce_tensor(tensor: Any, carry: Carry, reply: bool) -> Any:
    torch, kind = TORCH.module, type(tensor)
    if kind.__reduce_ex__ is not torch.Tensor.__reduce_ex__:
        return None  # A Parameter, for one. It pickles a plain tensor, which comes back here.
    if (
        kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        or tensor.layout is not torch.strided
        or tensor.is_quantized
        or tensor.is_nested
        or tensor.is_meta
    ):
        return (tensor.detach() if tensor.is_meta else tensor.detach().cpu()).__reduce_ex__(5)
    source = tensor.detach() if kind is torch.Tensor else tensor.as_subclass(torch.Tensor).detach()
    if kind is not torch.Tensor or vars(tensor):
        return _tensor_of_kind, (source, kind, vars(tensor))

    # A dense layout, such as channels last, is kept. Gaps and repeats are not.
    contiguous = source.is_contiguous()
    strides = source.stride() if contiguous else torch.empty_like(source, device="meta").stride()
    form = tuple(source.shape), strides, str(source.dtype).removeprefix("torch.")

    def write(memory: memoryview) -> None:
        if contiguous and source.is_cpu and not (source.is_conj() or source.is_neg()):
            copy_bytes(CPU, address_of(memory), CPU, source.data_ptr(), len(memory))
        else:
            _tensor(memory, *form, False).copy_(source)

    wants_gradient = not reply and tensor.requires_grad and tensor.is_leaf
    return _tensor, (carry(source.numel() * source.element_size(), write), *form, wants_gradient)


def _tensor(
    data: Any, shape: tuple[int, ...], strides: tuple[int, ...], dtype_name: str, wants_gradient: bool
) -> Any:
    torch = TORCH.load()
    dtype = getattr(torch, dtype_name)
    if _is_lent(data):
        tensor = torch.frombuffer(data, dtype=dtype).as_strided(shape, strides).detach()
    else:
        tensor = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
        copy_bytes(CPU, tensor.data_ptr(), CPU, address_of(data), len(data))
    return tensor.requires_grad_() if wants_gradient else tensor


def _tensor_of_kind(plain: Any, kind: type, attributes: dict[str, object]) -> Any:
    tensor = plain.as_subclass(kind)
    vars(tensor).update(attributes)
    return tensor


_REBUILDERS = {"_numpy_array": (NUMPY, _numpy_array), "_tensor": (TORCH, _tensor)}
