"""Pickles functions and classes: a library's by name, and the rest by value for ``namespaces`` to rebuild."""

import enum
import functools
import io
import marshal
import sys
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import cloudpickle

from oakum.core.modules import is_library, namespace_of, user_modules
from oakum.service.transport import exceptions, namespaces
from oakum.service.transport.digests import (
    Digester,
    globals_of,
    is_cached_function,
    library_name_of,
    names_in,
)

_HEADER = ("__name__", "__file__", "__package__", "__path__")
_ATTRIBUTES = ("name", "qualname", "module", "doc", "defaults", "kwdefaults", "annotations", "dict")
_VALUES = (int, float, complex, str, bytes, tuple, frozenset, types.NoneType, enum.Enum)


class Purpose(enum.Enum):
    settings = enum.auto()
    """From the service's owner to every worker, which adopts the namespaces."""
    request = enum.auto()
    reply = enum.auto()
    weights = enum.auto()
    """From one worker to the others, which have run the same ``load``."""


class Call:
    """Unpickles as ``function(*arguments)``."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


FrozenClasses = weakref.WeakKeyDictionary[type, bytes]


class DefinitionPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """With ``classes``, each class is pickled once and kept there, so that all workers get the same one."""

    def __init__(
        self,
        file: Any,
        purpose: Purpose,
        classes: FrozenClasses | None = None,
        buffer_callback: Callable[[Any], bool] | None = None,
    ) -> None:
        super().__init__(file, 5, buffer_callback)
        self.purpose, self._classes = purpose, classes
        self.digester: Digester | None = None
        self.private: dict[int, dict[str, Any]] = {}
        """What stands for each namespace that has been met, by its id."""
        self.named_modules: set[str] = set()
        """Those that the receiver will import."""
        self.kept: list[type] = []
        """The classes that replies will name without defining them."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type):
            return self._reduce_class(value)
        kind = type(value)
        if kind is types.FunctionType:
            return NotImplemented if self._has_name(value) else self._reduce_function(value)
        if kind is types.CodeType:  # cloudpickle drops the file's name, which tracebacks and compilers need.
            return marshal.loads, (marshal.dumps(value),)
        if kind is types.CellType:
            return _reduce_cell(value)
        if isinstance(value, BaseException):
            return exceptions.reduce(value)
        if name := library_name_of(value):
            return namespaces.exported, name
        if is_cached_function(value) and not self._has_name(value):
            return _cached, (value.__wrapped__, value.cache_parameters())
        if kind is types.ModuleType:
            self.named_modules.add(value.__name__)
        return NotImplemented

    def _has_name(self, value: Any) -> bool:
        module = value.__module__
        found = sys.modules.get(module)
        for part in value.__qualname__.split("."):
            found = getattr(found, part, None) if module != "__main__" else None
        if found is not value or not _is_importable(module):
            return False
        self.named_modules.add(module)
        return True

    def _reduce_class(self, kind: type) -> Any:
        if self._has_name(kind):
            return NotImplemented
        entry = namespaces.known.get(kind)
        if entry and entry.is_owners and self.purpose in (Purpose.reply, Purpose.weights):
            return namespaces.owners_class, (entry.token, kind.__qualname__)
        if entry and self._classes is not None and (pickled := entry.pickled or self._classes.get(kind)):
            return namespaces.load_class, (entry.token, pickled)
        reduced = super().reducer_override(kind)
        if reduced is NotImplemented or len(reduced) < 6:  # One of Python's own.
            return reduced
        token = namespaces.note_class(kind).token
        if self._classes is not None:
            file = io.BytesIO()
            DefinitionPickler(file, self.purpose).dump(kind)
            return namespaces.load_class, (token, self._classes.setdefault(kind, file.getvalue()))
        make, arguments, members, _, _, fill = reduced
        self.kept.append(kind)
        arguments = token, self.purpose is Purpose.settings, make, arguments
        return namespaces.make_class, arguments, (fill, members), None, None, namespaces.fill_class

    def _reduce_function(self, function: types.FunctionType) -> Any:
        values, purpose = function.__globals__, self.purpose
        name = function.__name__ if values.get(function.__name__) is function else None
        module, key = _module_of(values), namespaces.key_of(values)
        used = globals_of(function)
        submodules = _submodules(function, [values[each] for each in used])
        digests: namespaces.Digests = {}
        home: object
        if (
            purpose is Purpose.reply
            and name
            and key
            and module == "__main__"
            and _came_from_caller(key, name)
        ):
            return namespaces.exported, (module, name)
        if purpose is Purpose.weights and key:
            home, used = Call(namespaces.adopt, key, self._private(values)), []
        elif (
            module
            and _is_importable(module)
            and (purpose is Purpose.weights or is_library(sys.modules[module]))
        ):
            home, used, key = Call(namespaces.module_values, module), [], None
        elif purpose in (Purpose.reply, Purpose.weights):
            home, key = self._private(values), None
        else:
            key = namespaces.ORIGIN, id(values)
            self.digester = self.digester or Digester()
            digests = {each: self.digester.of_global(values, each) for each in filter(None, [*used, name])}
            if purpose is Purpose.settings:
                home = Call(namespaces.adopt, key, self._private(values))
            else:
                home = Call(namespaces.choose, key, self._private(values), digests)
        sent = {each: self._global(values, each) for each in used}
        attributes = {f"__{each}__": getattr(function, f"__{each}__") for each in _ATTRIBUTES}
        arguments = function.__code__, home, function.__closure__, name, digests.get(name or "")
        state = attributes, sent, key, digests, submodules
        return namespaces.make_function, arguments, state, None, None, namespaces.fill_function

    def _private(self, values: dict[str, Any]) -> dict[str, Any]:
        return self.private.setdefault(id(values), {name: values[name] for name in _HEADER if name in values})

    def _global(self, values: dict[str, Any], name: str) -> object:
        """What ``from module import name`` gave must stay that module's object."""
        value = values[name]
        is_plain = isinstance(value, (*_VALUES, type, types.FunctionType, types.ModuleType))
        if self.purpose is not Purpose.settings or is_plain or hasattr(type(value), "__array__"):
            return value
        place = _find_export(values, name)
        if place is None:
            return value
        assert self.digester is not None
        self.named_modules.add(place[0])
        is_data = isinstance(value, dict | list | set) or not is_library(sys.modules[place[0]])
        # The script may have changed the data of a module, which a fresh import would not show.
        if is_data and not callable(value) and _can_merge(value) and self.digester.of_value(value)[0]:
            return Call(namespaces.exported, *place, value)
        return Call(namespaces.exported, *place)


def _can_merge(value: object) -> bool:
    return isinstance(value, dict | list | set) or hasattr(value, "__dict__")


def _came_from_caller(key: namespaces.Key, name: str) -> bool:
    return name in namespaces.adopted[key].digests


def _is_importable(module: str) -> bool:
    by_value = cloudpickle.list_registry_pickle_by_value()
    is_by_value = any(module == each or module.startswith(f"{each}.") for each in by_value)
    return module != "__main__" and module in sys.modules and not is_by_value


def _module_of(values: dict[str, Any]) -> str | None:
    name = values.get("__name__")
    return name if isinstance(name, str) and namespace_of(sys.modules.get(name)) is values else None


def _find_export(values: dict[str, Any], name: str) -> tuple[str, str] | None:
    """A module is listed when its import ends, so the one that defines the object comes first."""
    value, own = values[name], user_modules()
    for module, found in list(sys.modules.items()):
        namespace = namespace_of(found)
        if namespace is values:
            if module != "__main__":
                return None
        elif module in own and _is_importable(module):
            for alias, each in list(namespace.items()):
                if each is value:
                    return module, alias
        elif namespace.get(name) is value and namespace.get("__name__") == module and is_library(found):
            return module, name
    return None


def _submodules(function: types.FunctionType, used: Iterable[object]) -> list[types.ModuleType]:
    """Those that the code reaches through their package, as after ``import a.b``."""
    cells = [contents for cell in function.__closure__ or () for contents in _contents(cell)]
    packages = [each for each in (*used, *cells) if "__path__" in namespace_of(each)]
    found: list[types.ModuleType] = []
    names = names_in(function.__code__) if packages else []
    while packages:
        prefix = namespace_of(packages.pop())["__name__"]
        for module in filter(None, (sys.modules.get(f"{prefix}.{name}") for name in names)):
            if type(module) is types.ModuleType and module not in found:
                found.append(module)
            if "__path__" in namespace_of(module) and namespace_of(module)["__name__"].startswith(
                f"{prefix}."
            ):
                packages.append(module)
    return found


def _contents(cell: types.CellType) -> tuple[object, ...]:
    try:
        return (cell.cell_contents,)
    except ValueError:  # Its variable has not been assigned.
        return ()


def _reduce_cell(cell: types.CellType) -> Any:
    """Closures that share a variable still share it."""
    return namespaces.make_cell, (), _contents(cell) or None, None, None, namespaces.fill_cell


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)
