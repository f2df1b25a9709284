"""What the results of ``guard`` and ``batched`` have in common: a function's name, and how it pickles."""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

from oakum.core.modules import namespace_of


class Decorated:
    """It is no plain function, so that it can bind ``self`` for its other methods too."""

    __name__: str
    __qualname__: str
    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any]) -> None:
        named: Any = function.func if isinstance(function, functools.partial) else function
        self.__name__ = self.__qualname__ = getattr(named, "__name__", type(named).__name__)
        functools.update_wrapper(self, function, updated=())  # type: ignore[arg-type]

    def _options(self) -> tuple[Any, ...]:
        """What ``__init__`` takes after the function."""
        raise NotImplementedError

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as a function does: by name, or by value where cloudpickle would. Counts do not travel."""
        function: Any = self.__wrapped__
        if isinstance(function, types.FunctionType) and _find(self.__module__, self.__qualname__) is self:
            # Its name now leads to this object, and a pickler that looks it up must find the function itself.
            function = vars(self).setdefault("_twin", _copy(function, f"{self.__qualname__}._twin"))
        return _restore, (function, type(self), self._options(), self.__module__, self.__qualname__)

    def __getattr__(self, name: str) -> Any:
        if name == "_twin":  # Another process is unpickling it by name.
            return self.__reduce__()[1][0]
        raise AttributeError(f"A {type(self).__name__.lower()} function has no attribute {name!r}.")


def decorate(function: Any, wrap: Callable[[Any], Decorated]) -> Any:
    """A static method or a class method stays one."""
    if isinstance(function, staticmethod | classmethod):
        return (_ClassMethod if isinstance(function, classmethod) else staticmethod)(wrap(function.__func__))  # type: ignore[arg-type]
    return wrap(function)


class _ClassMethod(classmethod):  # type: ignore[type-arg]
    """Since Python 3.13 a plain one would hand out an ``acall`` that is not bound to the class."""

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self.__func__.__get__(owner or type(instance))

    def __reduce__(self) -> tuple[Any, ...]:
        return _ClassMethod, (self.__func__,)


def _find(module: str, qualname: str) -> object:
    # Past a module's __getattr__, which in a worker would unpickle the very class that is being restored.
    first, *rest = qualname.split(".")
    found = namespace_of(sys.modules.get(module)).get(first)
    for name in rest:
        found = getattr(found, name, None)
    return found


def _copy(function: types.FunctionType, qualname: str) -> types.FunctionType:
    twin = types.FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
    )
    for name in ("__module__", "__name__", "__doc__", "__annotations__", "__kwdefaults__", "__dict__"):
        setattr(twin, name, getattr(function, name))
    twin.__qualname__ = qualname
    return twin


def _restore(
    function: Callable[..., Any], kind: type[Decorated], options: tuple[Any, ...], module: str, qualname: str
) -> Decorated:
    found = _find(module, qualname)
    if isinstance(found, kind) and vars(found).get("_twin") is function:
        return found
    restored = kind(function, *options)
    restored.__module__, restored.__qualname__ = module, qualname
    return restored
