"""Digests of globals, by which a process can tell that one has changed."""

import dis
import functools
import hashlib
import sys
import types
from typing import Any

import cloudpickle

from oakum import frameworks
from oakum.core.modules import is_library, is_library_file, namespace_of

_Place = tuple[dict[str, Any], str]


class TooMuch(Exception):
    """More bytes than the limit."""


def names_in(code: types.CodeType) -> list[str]:
    """The globals and attributes that the code uses, with those of the functions inside it."""
    inner = [name for each in code.co_consts if isinstance(each, types.CodeType) for name in names_in(each)]
    return list(dict.fromkeys([*code.co_names, *inner]))


def globals_of(function: types.FunctionType) -> list[str]:
    """The names of those that it reads or writes and that are bound, less the module's own dunders."""
    used = _global_names(function.__code__)
    return [name for name in used if name in function.__globals__ and not _is_dunder(name)]


@functools.lru_cache(4096)
def _global_names(code: types.CodeType) -> tuple[str, ...]:
    """A class's body reads globals too, wherever it has not bound the name itself."""
    names, own = [], {"__annotations__"}
    for step in dis.get_instructions(code):
        if step.opname == "STORE_NAME":
            own.add(step.argval)
        elif step.opname.endswith(("_GLOBAL", "_GLOBALS")) or (
            step.opname == "LOAD_NAME" and step.argval not in own
        ):
            names.append(step.argval)
    inner = (
        name for each in code.co_consts if isinstance(each, types.CodeType) for name in _global_names(each)
    )
    return tuple(dict.fromkeys([*names, *inner]))


def _is_dunder(name: str) -> bool:
    return name in ("__name__", "__file__", "__package__", "__path__", "__builtins__", "__spec__")


class Digester:
    """Remembers its answers, so make a new one once the values may have changed.

    Digests compare only within one process and its forks. With ``by_address`` an array counts as unchanged
    while it is the same object.
    """

    def __init__(self, *, by_address: bool = False) -> None:
        self.limit = float("inf")
        self._by_address = by_address
        self._own: dict[tuple[int, str], tuple[bytes, list[_Place]]] = {}

    def of_global(self, values: dict[str, Any], name: str) -> bytes:
        """It covers the globals of every function that the value holds."""
        total, due, seen = hashlib.blake2b(digest_size=16), [(values, name)], set()
        while due:
            values, name = due.pop()
            if (place := (id(values), name)) not in seen:
                seen.add(place)
                if place not in self._own:
                    digest, reached = self.of_value(values[name])
                    self._own[place] = digest or b"%d" % id(values[name]), reached
                total.update(self._own[place][0])
                due += self._own[place][1]
        return total.digest()

    def of_value(self, value: object) -> tuple[bytes | None, list[_Place]]:
        """None if it does not pickle. The list has the globals of the functions that it holds."""
        hasher = _Hasher(self.limit, self._by_address)
        try:
            hasher.dump(value)
        except TooMuch:
            raise
        except Exception:
            return None, []
        finally:
            hasher.clear_memo()
        return hasher.sink.hash.digest(), hasher.reached


class _Sink:
    def __init__(self, limit: float) -> None:
        self.hash, self.room = hashlib.blake2b(digest_size=16), limit

    def write(self, data: Any) -> None:
        view = data.raw() if hasattr(data, "raw") else memoryview(data)
        self.room -= view.nbytes
        if self.room < 0:
            raise TooMuch
        self.hash.update(view)


class _Hasher(cloudpickle.Pickler):  # type: ignore[misc]
    """What it writes is never unpickled, so ``tuple`` stands for any way to rebuild a thing."""

    def __init__(self, limit: float, by_address: bool) -> None:
        self.sink, self._by_address = _Sink(limit), by_address
        self.reached: list[_Place] = []
        super().__init__(self.sink, 5)

    def reducer_override(self, value: Any) -> Any:
        if value is tuple:
            return NotImplemented
        if isinstance(value, types.FunctionType) and not is_library_file(value.__code__.co_filename):
            self.reached += [(value.__globals__, name) for name in globals_of(value)]
            state = value.__defaults__, value.__kwdefaults__, value.__closure__, vars(value)
            return tuple, (hash(value.__code__),), state
        if isinstance(value, type | types.FunctionType | types.ModuleType) or library_name_of(value):
            return tuple, (id(value),), value.__closure__ if type(value) is types.FunctionType else None
        if frameworks.adapter_for(value):
            if self._by_address:
                return tuple, (id(value),)
            if getattr(value, "nbytes", 0) > self.sink.room:  # Before a GPU's array is copied to the host.
                raise TooMuch
        if is_cached_function(value):
            return tuple, (), (value.__wrapped__,)
        return NotImplemented


def is_cached_function(value: object) -> bool:
    return type(value).__name__ == "_lru_cache_wrapper"


_instances: dict[type, dict[int, str]] = {}


def library_name_of(value: object) -> tuple[str, str] | None:
    """The module and name of an object that a library keeps beside its class, such as a global generator."""
    kind = type(value)
    module = sys.modules.get(kind.__module__)
    names = _instances.get(kind)
    if names is None:
        if not is_library(module):
            return None
        # A collection, such as os.environ, is sent for its contents.
        found = {} if hasattr(kind, "__len__") else namespace_of(module).copy()
        names = _instances[kind] = {id(each): name for name, each in found.items() if type(each) is kind}
    name = names.get(id(value))
    return (kind.__module__, name) if name and namespace_of(module).get(name) is value else None
