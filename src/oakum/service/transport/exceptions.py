"""Pickles an exception by its fields. Plain pickle passes ``args`` to ``__init__``, which may differ."""

import copyreg
import types
from collections.abc import Callable
from typing import Any

# The first is the object that lacked an attribute, which may be a whole model.
_LEFT_OUT = ("obj", "__weakref__", "__dict__", "__suppress_context__")


def reduce(error: BaseException) -> Any:
    """``NotImplemented`` if its class has a way of its own."""
    kind = type(error)
    ways = ("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__")
    has_own = any(way in vars(base) for base in kind.__mro__ if not _is_built_in(base) for way in ways)
    return (
        NotImplemented if has_own or kind in copyreg.dispatch_table else by_fields(error, lambda each: each)
    )


def by_fields(error: BaseException, convert: Callable[[object], object]) -> tuple[Any, ...]:
    """``convert`` gives what to send for each field."""
    kind = type(error)
    members = {
        name: convert(value)
        for base in kind.__mro__
        if base is not BaseExceptionGroup
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType) and name not in _LEFT_OUT
        if (value := getattr(error, name, None)) is not None
        or (not _is_built_in(base) and hasattr(error, name))
    }
    attributes = {name: convert(value) for name, value in vars(error).items()}
    if isinstance(error, BaseExceptionGroup):
        parts, args = (error.message, list(error.exceptions)), error.args[:1]
        args += tuple(each if each is error.args[1] else convert(each) for each in error.args[1:])
    else:
        parts, args = (), tuple(map(convert, error.args))  # type: ignore[assignment]
    return _make, (kind, parts), (args, members, attributes), None, None, _fill


def _is_built_in(kind: type) -> bool:
    return kind.__module__ == "builtins"


def _make(kind: type[BaseException], parts: tuple[Any, ...]) -> BaseException:
    base: Any = kind
    while isinstance(base.__new__, types.FunctionType):  # One that is written in Python may take anything.
        base = base.__base__
    return base.__new__(kind, *parts)  # type: ignore[no-any-return]


def _fill(error: BaseException, state: tuple[Any, ...]) -> None:
    args, members, attributes = state
    for name, value in {"args": args, **members, **attributes}.items():
        # A class that came by value has lost its slots, so either kind of field may be the other here.
        if name == "args" or isinstance(getattr(type(error), name, None), types.MemberDescriptorType):
            BaseException.__setattr__(error, name, value)  # Past its own, since some errors are frozen.
        else:
            vars(error)[name] = value
