"""Takes mappings, sequences and dataclasses apart, and builds them again as the same type."""

import array
import contextlib
import copy
import dataclasses
from collections import ChainMap, UserDict, UserList, UserString, deque
from collections.abc import Mapping, Sequence
from typing import Any

# Sequences that can hold no array.
_FLAT = (str, bytes, bytearray, memoryview, range, UserString, array.array)


def parts(value: Any) -> dict[Any, Any] | None:
    """A container's children by key, position or field name, or None for anything else."""
    if isinstance(value, Mapping):
        return dict(value.items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = (field.name for field in dataclasses.fields(value))
        return {name: getattr(value, name) for name in names if hasattr(value, name)}
    if isinstance(value, Sequence) and not isinstance(value, _FLAT):
        return dict(enumerate(value))
    return None


def rebuild(value: Any, children: dict[Any, Any]) -> Any:
    """A container like ``value`` that holds ``children``. The original is not changed."""
    if isinstance(value, dict | UserDict | ChainMap):
        with contextlib.suppress(TypeError):  # A frozen dict refuses, and is built below.
            return _refill_mapping(value, children)
    elif isinstance(value, list | UserList | deque):
        made = copy.copy(value)
        made.clear()
        made.extend(children.values())
        return made
    elif isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(children.values())
    elif dataclasses.is_dataclass(value) and not isinstance(value, Mapping):
        record = copy.copy(value)  # Not through __init__, whose checks and conversions have had their turn.
        for name, child in children.items():
            object.__setattr__(record, name, child)
        return record
    return _rebuild_unfamiliar(value, children)


def _refill_mapping(value: Any, children: dict[Any, Any]) -> Any:
    made = copy.copy(value)
    for key in [key for key in made if key not in children]:
        del made[key]
    for key, child in children.items():
        made[key] = child
    return made


def _rebuild_unfamiliar(value: Any, children: dict[Any, Any]) -> Any:
    """A shallow copy might share its storage with the original, so there are two other ways to try."""

    def substitute() -> Any:
        # A deep copy keeps the other attributes, and takes each child from its memo instead of copying it.
        old = parts(value) or {}
        return copy.deepcopy(value, {id(child): children.get(key, child) for key, child in old.items()})

    def construct() -> Any:
        return type(value)(dict(children) if isinstance(value, Mapping) else list(children.values()))

    cause = None
    for attempt in (construct, substitute) if isinstance(value, tuple) else (substitute, construct):
        try:
            made = attempt()
            held = parts(made) or {}
        except Exception as error:
            cause = error
            continue
        if held.keys() == children.keys() and all(held[key] is children[key] for key in held):
            return made
    plain = "dict" if isinstance(value, Mapping) else "list"
    raise TypeError(
        f"A {type(value).__qualname__} cannot be rebuilt with other contents. Pass {plain}(value) instead."
    ) from cause
