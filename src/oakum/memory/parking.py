"""Parks a GPU's pooled memory on the host, and brings it back."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from oakum import _native
from oakum.core.events import emit
from oakum.core.locks import new_lock
from oakum.core.sizes import format_size
from oakum.memory import caches, counted, notices

#: The GPUs that are asleep or on their way. One that an allocation has woken stays until ``wake`` finds out.
sleepers: set[int] = set()

# Reentrant, because emptying a cache can run a finalizer that makes a guarded call.
_lock = new_lock()
_told: set[str] = set()


@dataclass(frozen=True, slots=True)
class Parked:
    """What ``sleep`` did, in bytes. ``left`` is still on the GPU, and ``left_by`` says whose it is.

    ``stayed`` says why the context is still there, if it was asked to go.
    """

    parked: int = 0
    left: int = 0
    left_by: dict[str, int] = field(default_factory=dict, hash=False)
    stayed: str | None = None

    def __str__(self) -> str:
        owners = ", ".join(f"{name} {format_size(size)}" for name, size in self.left_by.items())
        left = f"; {format_size(self.left)} left on the GPU ({owners})" if self.left else ""
        stayed = f"; the context stays because {self.stayed}" if self.stayed else ""
        return f"{format_size(self.parked)} parked{left}{stayed}"


def sleep(index: int, refuse_if_in_use: Callable[[], None]) -> Parked:
    """The GPU joins ``sleepers`` before the check, so a call that the check misses waits in ``wake``."""
    if index not in _native.active_gpus() or _native.is_away():
        return Parked()
    notices.listen()
    notices.deliver()
    with _lock:
        try:
            sleepers.add(index)
            refuse_if_in_use()
            _native.synchronize(index)  # It refuses during a capture, which emptying caches would spoil.
            caches.empty_cache(index)
            sleepers.add(index)  # Again, since a finalizer may have made a guarded call meanwhile.
            refuse_if_in_use()
            parked, left = _native.sleep(index)
        finally:
            if not _native.is_asleep(index):
                sleepers.discard(index)
        left_by = _left_by(index, left)
    result = Parked(parked, sum(left_by.values()), left_by)
    emit("sleep", f"cuda:{index}", "pool", "requested", bytes=parked, left=result.left)
    if result.left:
        text = (
            f"{result}. Only the paged pool can sleep, and install(adopt=True) puts plain allocations in it."
        )
        emit("not_parked", f"cuda:{index}", "pool", "outside_the_pool", bytes=result.left, text=text)
    return result


def leave(index: int, refuse_if_in_use: Callable[[], None]) -> Parked:
    """Takes the whole process off every card. If it cannot go, the GPU sleeps as far as it can."""
    if not _native.driver_started() or _native.is_away():
        return Parked()
    notices.listen()
    refuse_if_in_use()
    if not (obstacle := _native.reason_to_stay()):
        for each in _native.active_gpus():
            _native.synchronize(each)  # It refuses during a capture, which emptying caches would spoil.
            caches.empty_cache(each)
        size, obstacle = _native.leave_card("requested")
        notices.deliver()
        if not obstacle:
            return Parked(size)
    if obstacle not in _told:
        _told.add(obstacle)
        emit("stay", None, "pool", "cannot_leave", text=f"This process stays on the card because {obstacle}.")
    return replace(sleep(index, refuse_if_in_use), stayed=obstacle)


def wake(index: int, reason: str) -> int:
    returned = _native.return_to_card()
    with _lock:
        was_asleep = _native.is_asleep(index)
        size = _native.wake(index) if was_asleep else 0
        sleepers.discard(index)
    notices.deliver()
    if was_asleep:
        emit("wake", f"cuda:{index}", "pool", reason, bytes=size)
    return returned + size


def _left_by(index: int, left: int) -> dict[str, int]:
    with caches.visiting(index) as started:
        held = counted.held_by_libraries(index, started) - counted.by_library(index, pooled=True)
    held[counted.POOL_NAME] = left - counted.by_library(index, pooled=False).total()
    return dict((+held).most_common())


def _start_afresh() -> None:
    global _lock
    _lock = new_lock()
    sleepers.clear()


os.register_at_fork(after_in_child=_start_afresh)
