"""Pickles ``load`` and the other settings, with the definitions of the script that they come from."""

import contextlib
import functools
import io
import sys
import types
import warnings
from typing import Any

from oakum.core.classification import summarize
from oakum.core.modules import namespace_of
from oakum.recovery.slots import Slots, is_shareable
from oakum.service.transport import namespaces
from oakum.service.transport.definitions import DefinitionPickler, Purpose
from oakum.service.transport.digests import Digester, TooMuch, is_cached_function

# A definition that load does not mention goes along only if it is this small, with all that it refers to.
_LARGEST_UNMENTIONED = 1 << 20

# Replies name these classes, so they must not be collected.
_kept: set[type] = set()


class SettingsPickler:
    def __init__(self) -> None:
        self.named_modules: set[str] = set()
        """Those that unpickling the settings imports."""
        self.slots: list[Slots] = []
        """The user's own among them."""
        self._digester = Digester()
        self._namespaces: set[int] = set()

    def dumps(self, name: str, value: object) -> bytes:
        try:
            pickler, pickled = self._run(value, io.BytesIO())
        except Exception as error:
            raise TypeError(
                f"{name} cannot be sent to a worker, because it or something that it refers to cannot be "
                f"pickled ({summarize(error)}). Make such things inside load."
            ) from error
        self.named_modules |= pickler.named_modules
        self.slots += pickler.slots
        self._namespaces |= pickler.private.keys()
        return pickled

    def homes(self) -> dict[namespaces.Key, str]:
        """The modules that workers import anyway. Their closures must not get a second set of globals."""
        ids = {name: id(namespace_of(sys.modules.get(name))) for name in (*self.named_modules, "__main__")}
        return {
            (namespaces.ORIGIN, number): name
            for name, number in ids.items()
            if number in self._namespaces or name == "__main__"
        }

    def definitions(self) -> dict[str, bytes]:
        """The script's classes and functions, each by itself. Call it last."""
        found = {}
        self._digester.limit = _LARGEST_UNMENTIONED
        for name, value in namespace_of(sys.modules["__main__"]).copy().items():
            is_definition = issubclass(type(value), type | types.FunctionType) or is_cached_function(value)
            if is_definition and value.__module__ == "__main__":
                with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
                    found[name] = self._run(value, _SmallFile())[1]
        return found

    def _run(self, value: object, file: io.BytesIO) -> tuple["_Pickler", bytes]:
        pickler = _Pickler(file)
        pickler.digester = self._digester
        try:
            pickler.dump(value)
        finally:
            pickler.clear_memo()
        _kept.update(pickler.kept)
        return pickler, file.getvalue()


class _Pickler(DefinitionPickler):
    """Several pickles go to one worker, and a ``Slots`` that is in two of them must still be one."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, Purpose.settings)
        self.slots: list[Slots] = []

    def reducer_override(self, value: Any) -> Any:
        if type(value) is Slots:
            self.slots += [value] * is_shareable(value)
            return _same_slots, (id(value), value.count)
        return super().reducer_override(value)


@functools.cache
def _same_slots(identity: int, count: int) -> Slots:
    return Slots(count)


class _SmallFile(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > _LARGEST_UNMENTIONED:
            raise TooMuch
        return super().write(data)
