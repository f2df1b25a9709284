"""Unpickles functions and classes that came by value, so that each exists once in a process.

A worker *adopts* the namespaces of the functions that come with ``load``. The script's becomes its own
``__main__``. Each global arrives with a digest of the caller's value. While that digest stays the same, the
worker's own value counts, with whatever ``load`` did to it. A function that needs a global which the caller
has since changed gets a private namespace, so no request changes what another one sees.
"""

import builtins
import importlib
import pickle
import sys
import types
import uuid
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

#: Which process made a namespace, and its id there.
Key = tuple[str, int]
Digests = dict[str, bytes]


@dataclass(eq=False)
class Namespace:
    key: Key
    values: dict[str, Any]
    digests: Digests = field(default_factory=dict)

    def agrees(self, digests: Digests) -> bool:
        return all(name not in self.values or self.digests.get(name) == digests[name] for name in digests)


@dataclass(eq=False)
class Known:
    """What this process knows of a class that travels by value."""

    token: str
    is_finished: bool = True
    is_owners: bool = False
    """It came with the service's settings, so the caller and every worker have it."""
    pickled: bytes | None = None
    """As it arrived, for passing on."""


ORIGIN = uuid.uuid4().hex

adopted: dict[Key, Namespace] = {}
known: "weakref.WeakKeyDictionary[type, Known]" = weakref.WeakKeyDictionary()
#: The script's definitions that ``__main__`` has been asked for by name.
looked_up: list[str] = []

_classes: "weakref.WeakValueDictionary[str, type]" = weakref.WeakValueDictionary()
_unfinished: "weakref.WeakSet[types.FunctionType]" = weakref.WeakSet()
_homes: dict[Key, str] = {}


def become_script(homes: dict[Key, str], definitions: dict[str, bytes]) -> None:
    """In a new worker. ``homes`` names the module that each of the caller's namespaces is.

    ``definitions`` are unpickled when something asks for them, as a checkpoint that names a class does.
    """

    def look_up(name: str) -> object:
        if name not in definitions:
            raise AttributeError(
                f"module '__main__' has no attribute {name!r} in this worker. Mention it in load, so that it "
                "is sent along."
            )
        looked_up.append(name)
        return vars(script).setdefault(name, pickle.loads(definitions[name]))

    script = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(script).update(__getattr__=look_up, __builtins__=builtins)
    _homes.update(homes)


def key_of(values: dict[str, Any]) -> Key | None:
    return next((each.key for each in list(adopted.values()) if each.values is values), None)


def note_class(kind: type) -> Known:
    entry = known.get(kind) or known.setdefault(kind, Known(uuid.uuid4().hex))
    _classes[entry.token] = kind
    return entry


def merge(live: Any, sent: Any) -> Any:
    """Gives ``live`` the state of ``sent`` where it can, since others refer to it. Returns the one to use."""
    if type(live) is not type(sent) or callable(live):
        return sent
    if isinstance(live, list):
        live[:] = sent
    elif isinstance(live, dict | set):
        live.clear()
        live.update(sent)
    elif hasattr(live, "__dict__"):
        vars(live).update(vars(sent))
    elif type(live) is not object:
        return sent
    return live


# The rest is named by pickles.


def module_values(name: str) -> dict[str, Any]:
    return vars(importlib.import_module(name))


def exported(module: str, name: str, *sent: object) -> object:
    """A module's own object. ``sent`` is the caller's, which the caller may have changed."""
    try:
        values = module_values(module)
    except ImportError:
        if not sent:
            raise
        return sent[0]
    if sent:
        values[name] = merge(values.get(name), sent[0])
    return getattr(sys.modules[module], name)


def adopt(key: Key, header: dict[str, Any]) -> dict[str, Any]:
    if key not in adopted:
        values = module_values(_homes[key]) if key in _homes else {}
        values.update({name: value for name, value in header.items() if values.get(name) is None})
        adopted[key] = Namespace(key, values)
    return adopted[key].values


def choose(key: Key, private: dict[str, Any], digests: Digests) -> dict[str, Any]:
    """The globals for a request's function."""
    namespace = adopted.get(key)
    if namespace is None and _homes.get(key) == "__main__":
        return adopt(key, private)
    if namespace is None:
        return private
    if namespace.agrees(digests):
        return namespace.values
    private.update(namespace.values | private)
    return private


def make_function(
    code: types.CodeType, values: dict[str, Any], cells: Any, name: str | None, digest: bytes | None
) -> types.FunctionType:
    """``name`` is given if the function is that global of its own namespace."""
    key = key_of(values)
    live = values.get(name) if key and name else None
    if isinstance(live, types.FunctionType) and live.__code__ == code and live.__globals__ is values:
        return live
    values.setdefault("__builtins__", builtins)
    function = types.FunctionType(code, values, None, None, cells)
    _unfinished.add(function)
    if key and name and name not in values:
        values[name], adopted[key].digests[name] = function, digest or b""
    return function


def fill_function(function: types.FunctionType, state: tuple[Any, ...]) -> None:
    attributes, sent, key, digests, _submodules = state
    if function not in _unfinished:
        return
    for name, value in attributes.items():
        setattr(function, name, value)
    values, namespace = function.__globals__, adopted.get(key)
    for name, value in sent.items():
        if namespace is None:
            values[name] = value
        elif values is not namespace.values:
            if namespace.digests.get(name) != digests[name]:
                values[name] = value
        elif name not in namespace.digests or name not in values:
            values[name] = merge(values[name], value) if values.get(name, value) is not value else value
            namespace.digests[name] = digests[name]
    _unfinished.discard(function)


def make_cell() -> types.CellType:
    return types.CellType()


def fill_cell(cell: types.CellType, contents: tuple[object]) -> None:
    (cell.cell_contents,) = contents


def make_class(token: str, is_owners: bool, make: Callable[..., type], arguments: tuple[Any, ...]) -> type:
    kind = _classes.get(token)
    if kind is None:
        kind = _classes.setdefault(token, make(*arguments))
        known.setdefault(kind, Known(token, is_finished=False, is_owners=is_owners))
    return kind


def fill_class(kind: type, state: tuple[Callable[[type, Any], object], Any]) -> None:
    fill, members = state
    if not known[kind].is_finished:
        fill(kind, members)
        known[kind].is_finished = True


def load_class(token: str, pickled: bytes) -> type:
    kind = _classes.get(token)
    if kind is None or not known[kind].is_finished:
        kind = pickle.loads(pickled)
        known[kind].pickled = pickled
    return kind


def owners_class(token: str, name: str) -> type:
    if token not in _classes:
        raise pickle.UnpicklingError(f"{name} is a class of the program that made the service.")
    return _classes[token]
