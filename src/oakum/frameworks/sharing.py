"""How each framework's arrays are pickled so that their memory can move to where processes share it.

Pickling names each stretch of memory as a ``Piece``. Unpickling gets a ``Span`` in its place, and builds the
arrays on that with the same strides, so tied weights and views stay as they were.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from oakum._native import CPU
from oakum.frameworks.cupy import CUPY
from oakum.frameworks.jax import JAX
from oakum.frameworks.numpy import NUMPY
from oakum.frameworks.torch import TORCH
from oakum.frameworks.transformers import reduce_model

# A column of a large file, say, is copied out rather than shared with all that lies between its items.
_MOST_WASTE = 64 << 20


@dataclass(eq=False, slots=True)
class Piece:
    """Memory that ``owner`` keeps alive, on the device ``place``."""

    place: int
    address: int
    size: int
    owner: object
    written: bool = False
    parameter: bool = False

    @property
    def private(self) -> bool:
        """Whether each worker gets a writable copy."""
        return self.written and not self.parameter


@dataclass(eq=False, slots=True)
class Span:
    """A piece's new home: ``host`` memory, or ``address`` on a GPU, which ``owner`` keeps alive.

    For a private piece, ``host`` is the original from which to make a copy on ``place``.
    """

    place: int
    size: int
    private: bool = False
    host: memoryview | None = None
    address: int = 0
    owner: object = None
    storage: Any = None


class Reducer:
    """For one pickle. It refers to every piece of PyTorch's, so drop it before moving them."""

    def __init__(self) -> None:
        self._storages: dict[int, Piece] = {}

    def reduce(self, value: Any) -> Any:
        """What ``__reduce__`` would return, or None to leave ``value`` to its own way of pickling."""
        if NUMPY.loaded() and NUMPY.owns(value):
            return _reduce_numpy(value)
        if CUPY.loaded() and CUPY.owns(value):
            piece, offset = _piece_of(value, CUPY.place_of(value), value.data.ptr)
            return _cupy_array, (piece, offset, value.shape, value.dtype, value.strides)
        if JAX.loaded() and JAX.owns(value):
            raise TypeError("JAX keeps its arrays in memory of its own, so share them as NumPy arrays")
        return self._reduce_torch(value) if TORCH.loaded() else None

    def _reduce_torch(self, value: Any) -> Any:
        # Every kind of tensor pickles down to storages, be it sparse, quantized or of a subclass.
        torch = TORCH.module
        if isinstance(value, torch.TypedStorage):
            return _torch_storage, (self._piece_of_storage(value._untyped_storage), value.dtype)
        if isinstance(value, torch.UntypedStorage):
            return _torch_storage, (self._piece_of_storage(value), torch.uint8)
        if isinstance(value, torch.nn.Module):
            for piece in self._pieces_of_tensors(value.buffers(recurse=False)):
                piece.written = True
            for piece in self._pieces_of_tensors(value.parameters(recurse=False)):
                piece.parameter = True
            return reduce_model(value)
        return None

    def _pieces_of_tensors(self, tensors: Any) -> list[Piece]:
        torch = TORCH.module
        return [
            self._piece_of_storage(tensor.untyped_storage())
            for tensor in tensors
            if type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
            and not torch.nn.parameter.is_lazy(tensor)
            and tensor.layout is torch.strided
            and not tensor.is_meta
        ]

    def _piece_of_storage(self, storage: Any) -> Piece:
        if storage._cdata not in self._storages:
            place = TORCH.place_of(storage)
            if place is None:
                raise TypeError(f"it has a tensor on {storage.device}, which is neither the CPU nor a GPU")
            self._storages[storage._cdata] = Piece(place, storage.data_ptr(), storage.nbytes(), storage)
        return self._storages[storage._cdata]


def is_model(value: object) -> bool:
    """Whether this is a model, which is callable and so passes for a function that builds one."""
    return TORCH.loaded() and isinstance(value, TORCH.module.nn.Module)


def _piece_of(array: Any, place: int, first: int) -> tuple[Piece, int]:
    """The memory that the array reaches, and where in it the first item is."""
    if not array.size:
        return Piece(place, 0, 0, None), 0
    reaches = [(length - 1) * stride for length, stride in zip(array.shape, array.strides, strict=True)]
    before = -sum(reach for reach in reaches if reach < 0)
    return Piece(place, first - before, sum(map(abs, reaches)) + array.itemsize, array), before


def _reduce_numpy(array: Any) -> Any:
    numpy, kind = NUMPY.module, type(array)
    if array.dtype.hasobject or not array.nbytes:
        return None
    if kind is numpy.ndarray or kind is numpy.memmap:
        piece, offset = _piece_of(array, CPU, array.ctypes.data)
        if piece.size > max(_MOST_WASTE, 8 * array.nbytes):
            return _reduce_numpy(numpy.array(array))
        return _numpy_array, (piece, offset, array.shape, array.dtype, array.strides)
    if hasattr(array, "mask") and kind is numpy.ma.MaskedArray:
        mask = None if array.mask is numpy.ma.nomask else array.mask
        return _masked_array, (array.data, mask, array.fill_value, array.hardmask)
    if all(getattr(kind, name) is getattr(numpy.ndarray, name) for name in ("__reduce__", "__reduce_ex__")):
        return _array_of_kind, (array.view(numpy.ndarray), kind, getattr(array, "__dict__", {}))
    return None


def _array_of_kind(plain: Any, kind: type, attributes: dict[str, object]) -> Any:
    array = plain.view(kind)
    getattr(array, "__dict__", {}).update(attributes)
    return array


def _numpy_array(span: Span, offset: int, shape: Sequence[int], dtype: Any, strides: Sequence[int]) -> Any:
    assert span.host is not None
    numpy = NUMPY.load()
    # Through frombuffer, which remembers that the view is read-only, so the flag cannot be set again.
    return numpy.ndarray(shape, dtype, numpy.frombuffer(span.host.toreadonly(), "u1"), offset, strides)


def _masked_array(data: Any, mask: Any, fill_value: object, hard: bool) -> Any:
    masked = NUMPY.load().ma
    return masked.MaskedArray(
        data, masked.nomask if mask is None else mask, fill_value=fill_value, hard_mask=hard
    )


def _cupy_array(span: Span, offset: int, shape: Sequence[int], dtype: Any, strides: Sequence[int]) -> Any:
    cupy = CUPY.load()
    memory = cupy.cuda.UnownedMemory(span.address, span.size, span.owner, span.place)
    return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, offset), strides if span.size else None)


def _torch_storage(span: Span, dtype: Any) -> Any:
    torch = TORCH.load()
    if span.storage is None:
        span.storage = _torch_bytes(torch, span).untyped_storage()
    return torch.TypedStorage(wrap_storage=span.storage, dtype=dtype, _internal=True)


def _torch_bytes(torch: Any, span: Span) -> Any:
    device = "cpu" if span.place == CPU else f"cuda:{span.place}"
    if not span.size:
        return torch.empty(0, dtype=torch.uint8, device=device)
    if span.host is not None:
        return torch.frombuffer(span.host, dtype=torch.uint8).to(device, copy=span.private)
    # PyTorch refuses an interface that says it is read-only.
    interface = {"version": 2, "shape": (span.size,), "typestr": "|u1", "data": (span.address, False)}
    lender = SimpleNamespace(__cuda_array_interface__=interface, owner=span.owner)
    return torch.as_tensor(lender, device=device)
