"""Turns a value into a pickle, and a list of the large stretches of bytes that go beside it."""

import functools
import pickle
import sys
from types import SimpleNamespace
from typing import Any, NamedTuple

import cloudpickle

from oakum.core.classification import Fault, classify, summarize
from oakum.core.errors import TooLarge
from oakum.core.sizes import format_size
from oakum.frameworks.sending import Write, reduce_array

# Below this an array is cheaper inside the pickle.
_BESIDE = 16 << 10

_dump = pickle.Pickler.dump


class Stretch(NamedTuple):
    size: int
    write: Write
    foreign: bool


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """``run`` leaves the pickle in ``pieces``, and the rest in ``stretches``. ``reset`` allows another run.

    Neither is a snapshot yet: both refer to the value's own memory.
    """

    def __init__(self, reply: bool, whole: bool = False) -> None:
        self.pieces: list[Any] = []
        self.stretches: list[Stretch] = []
        self._reply, self._whole = reply, whole
        self._promised: dict[int, Stretch] = {}
        self._carried, self._limit, self._what = 0, 0, ""
        super().__init__(SimpleNamespace(write=self.pieces.append), 5, None if whole else self._place_buffer)

    def run(self, value: object, limit: int, what: str) -> None:
        self._carried, self._limit, self._what = 0, limit, what
        try:
            _dump(self, value)
        except Exception as error:
            if isinstance(error, MemoryError) or classify(error) is not Fault.other:
                raise
            reason = "it is nested too deeply" if isinstance(error, RecursionError) else error
            raise TypeError(
                f"{what} cannot be pickled, and so cannot go to another process: {reason}. "
                "Use arrays, numbers, text and containers of them, or objects that pickle."
            ) from error

    def reset(self) -> None:
        self.clear_memo()
        self.pieces.clear()
        self.globals_ref.clear()

    def forget(self) -> None:
        """Lets go of the value now. The pickler is in a cycle with itself, so dropping it would not."""
        self.reset()
        self.stretches.clear()
        self._promised.clear()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type):
            if self._reply and value.__module__ == "__main__":
                return _callers_class, (value.__qualname__, _class_by_value(value))
        elif reduced := reduce_array(value, self._carry, self._reply):
            return reduced
        return super().reducer_override(value)

    def _carry(self, size: int, write: Write) -> object:
        self._carried += size
        require_fit(self._carried, self._limit, self._what)  # Before a broadcast view is written out in full.
        if size < _BESIDE or self._whole:
            data = bytearray(size)
            if size:
                write(memoryview(data))
            return data
        stand_in = pickle.PickleBuffer(bytearray(1))
        self._promised[id(stand_in)] = Stretch(size, write, False)
        return stand_in

    def _place_buffer(self, buffer: pickle.PickleBuffer) -> bool:
        """Whether the buffer goes inside the pickle."""
        stretch = self._promised.pop(id(buffer), None)
        if stretch is None:
            source = buffer.raw()
            if len(source) < _BESIDE:
                return True
            stretch = Stretch(len(source), lambda memory: memory.__setitem__(slice(None), source), True)
        self.stretches.append(stretch)
        return False


def require_fit(size: int, limit: int, what: str) -> None:
    if size > limit:
        raise TooLarge(
            f"{what} would take at least {format_size(size)}, and queue_bytes is {format_size(limit)}. "
            "Send less at a time, or raise queue_bytes.",
            device="cpu",
        )


def dumps(value: object, what: str = "The value") -> bytes:
    """A worker's value as one pickle, for ``pickle.loads`` in the caller."""
    pickler = Pickler(reply=True, whole=True)
    try:
        pickler.run(value, sys.maxsize, what)
        return b"".join(pickler.pieces)
    finally:
        pickler.forget()


def dumps_setting(name: str, value: object) -> bytes:
    """One of a service's settings, such as ``load``, for ``pickle.loads`` in each worker."""
    try:
        return bytes(cloudpickle.dumps(value))
    except Exception as error:
        raise TypeError(
            f"{name} cannot be sent to a worker, because it or something that it refers to cannot be pickled "
            f"({summarize(error)}). Make such things inside load."
        ) from error


@functools.lru_cache(256)
def _class_by_value(kind: type) -> bytes:
    return bytes(cloudpickle.dumps(kind))


def _callers_class(name: str, by_value: bytes) -> object:
    # Unpickling the worker's copy would give the original methods that are cut off from its globals.
    found: object = sys.modules["__main__"]
    for part in name.split("."):
        found = getattr(found, part, None)
    is_same = isinstance(found, type) and (found.__module__, found.__qualname__) == ("__main__", name)
    return found if is_same else pickle.loads(by_value)
