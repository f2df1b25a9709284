"""Turns a value into a pickle, and a list of the large stretches of bytes that go beside it."""

import io
import pickle
import re
import sys
from types import SimpleNamespace
from typing import Any, NamedTuple

from oakum.core.classification import Fault, classify
from oakum.core.errors import TooLarge
from oakum.core.notes import add_note
from oakum.core.sizes import format_size
from oakum.frameworks.sending import Write, find_quick, reduce_array
from oakum.service.transport.definitions import DefinitionPickler, FrozenClasses, Purpose

# Below this an array is cheaper inside the pickle.
_BESIDE = 16 << 10

_dump = pickle.Pickler.dump

# How Python and libraries say that a kind of object does not pickle.
_REFUSAL = re.compile(r"pickl|seriali[sz]|__reduce|__getstate__|through inheritance", re.IGNORECASE)


class Stretch(NamedTuple):
    size: int
    write: Write
    foreign: bool


class Pickler(DefinitionPickler):
    """``run`` leaves the pickle in ``pieces``, and the rest in ``stretches``. ``reset`` allows another run.

    Neither is a snapshot yet: both refer to the value's own memory.
    """

    def __init__(self, reply: bool, classes: FrozenClasses | None = None, whole: bool = False) -> None:
        self.pieces: list[Any] = []
        self.stretches: list[Stretch] = []
        self._reply, self._whole = reply, whole
        self._promised: dict[int, Stretch] = {}
        self._carried, self._limit, self._what = 0, 0, ""
        file, purpose = SimpleNamespace(write=self.pieces.append), Purpose.reply if reply else Purpose.request
        super().__init__(file, purpose, classes, None if whole else self._place_buffer)

    def run(self, value: object, limit: int, what: str) -> None:
        self._carried, self._limit, self._what = 0, limit, what
        try:
            _dump(self, value)
        except Exception as error:
            if isinstance(error, MemoryError) or classify(error) is not Fault.other:
                raise
            kinds = pickle.PicklingError, RecursionError, NotImplementedError
            if not (isinstance(error, kinds) or _REFUSAL.search(str(error))):
                add_note(error, f"{what} raised this while being read, to be sent to another process.")
                raise
            reason = "it is nested too deeply" if isinstance(error, RecursionError) else error
            raise TypeError(
                f"{what} cannot be pickled, and so cannot go to another process: {reason}. "
                "Use arrays, numbers, text and containers of them, or objects that pickle."
            ) from error

    def reset(self) -> None:
        self.clear_memo()
        self.pieces.clear()
        if self.private:
            self.private, self.digester = {}, None

    def forget(self) -> None:
        """Lets go of the value now. The pickler is in a cycle with itself, so dropping it would not."""
        self.reset()
        self.stretches.clear()
        self._promised.clear()

    def reducer_override(self, value: Any) -> Any:
        return reduce_array(value, self._carry, self._reply) or super().reducer_override(value)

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


def dumps(value: object, what: str = "The value", kind: type[Pickler] = Pickler) -> bytes:
    """A worker's value as one pickle, for ``pickle.loads`` in the caller."""
    pickler = kind(reply=True, whole=True)
    try:
        pickler.run(value, sys.maxsize, what)
        return b"".join(pickler.pieces)
    finally:
        pickler.forget()


class _QuickUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (found := find_quick(module, name)) is None:
            raise pickle.UnpicklingError(f"{module}.{name} may take any time.")
        return found


def load_quickly(pickled: bytes) -> Any:
    """For plain data and arrays. It raises rather than import anything, or run any of the user's code."""
    return _QuickUnpickler(io.BytesIO(pickled)).load()
