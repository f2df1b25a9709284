"""The objects that ``per_device`` has built, and which thread used which, so that they can be dropped."""

from __future__ import annotations

import gc
import itertools
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from oakum.core.locks import new_lock
from oakum.devices import choice
from oakum.devices.choice import HasOrdinal
from oakum.memory import caches

T = TypeVar("T")

#: A number that is larger at every call. Uses are stamped with it, so a guard has nothing to set up or undo.
mark = itertools.count(1).__next__


class _Copy(Generic[T]):
    __slots__ = ("builder", "built_at", "held_after", "lock", "used_at", "value")
    value: T

    def __init__(self) -> None:
        self.lock = new_lock()
        self.builder: int | None = None  # The thread that is building it, or did.
        self.built_at = 0
        self.held_after = 0
        self.used_at: dict[int, int] = {}  # By thread.


class Copies(Generic[T]):
    """What ``build`` has returned for each device."""

    def __init__(self, build: Callable[[Any], T], name: str) -> None:
        self.name = name
        self._build = build
        self._by_device: dict[HasOrdinal, _Copy[T]] = {}
        _registry[mark()] = self

    def on(self, device: HasOrdinal) -> T:
        copy = self._by_device.get(device) or self._by_device.setdefault(device, _Copy())
        thread = threading.get_ident()
        if not copy.built_at:
            self._fill(copy, device, thread)
        copy.used_at[thread] = mark()
        return copy.value

    def _fill(self, copy: _Copy[T], device: HasOrdinal, thread: int) -> None:
        if copy.builder == thread:
            raise RecursionError(f"{self.name} asked for its own object on {device} while building it.")
        with copy.lock:
            if copy.built_at:
                return
            _ever_used.add(device)
            entry = choice.enter(device)
            try:
                copy.builder = thread
                copy.value = self._build(device)
                copy.held_after = caches.held_bytes(device._ordinal)
                copy.built_at = mark()
            finally:
                if not copy.built_at:
                    copy.builder = None
                choice.leave(entry)

    def clear(self) -> None:
        for device in list(self._by_device):
            _drop([self], device)


_registry: weakref.WeakValueDictionary[int, Copies] = weakref.WeakValueDictionary()  # type: ignore[type-arg]
_ever_used: set[HasOrdinal] = set()


def _all() -> list[Copies[object]]:
    return [copies for reference in _registry.valuerefs() if (copies := reference()) is not None]


def _used_since(since: int, device: HasOrdinal) -> dict[Copies[object], _Copy[object]]:
    thread = threading.get_ident()
    found = {copies: copies._by_device.get(device) for copies in _all()}
    return {copies: copy for copies, copy in found.items() if copy and copy.used_at.get(thread, 0) > since}


def used_since(since: int, device: HasOrdinal) -> list[str]:
    """The names of the objects that this thread has used on the device since a ``mark()``."""
    return [copies.name for copies in _used_since(since, device)]


def held_after_build(since: int, device: HasOrdinal) -> int | None:
    """``held_bytes`` just after the newest of those objects was built, or None if all predate the mark."""
    built = [copy for copy in _used_since(since, device).values() if copy.built_at > since]
    return max(built, key=lambda copy: copy.built_at).held_after if built else None


def any_copy(device: HasOrdinal) -> bool:
    """Whether the device has any object."""
    return device in _ever_used and any(device in copies._by_device for copies in _all())


def drop_used_since(since: int, device: HasOrdinal) -> list[str]:
    """Drops the objects that ``used_since`` names, and returns their names."""
    used = list(_used_since(since, device))
    _drop(used, device)
    return [copies.name for copies in used]


def drop_all(device: HasOrdinal) -> None:
    _drop(_all(), device)


def _drop(owners: list[Copies[object]] | list[Copies[T]], device: HasOrdinal) -> None:
    # Their destructors free GPU memory, so they run on its device. Models are often in reference cycles.
    with caches.visiting(device._ordinal):
        if sum(copies._by_device.pop(device, None) is not None for copies in owners):
            gc.collect()


def _forget_unfinished_builds() -> None:
    """Their threads do not exist in a forked child, and would hold the locks for ever."""
    for copies in _all():
        copies._by_device = {device: copy for device, copy in copies._by_device.items() if copy.built_at}


os.register_at_fork(after_in_child=_forget_unfinished_builds)
