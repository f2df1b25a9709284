"""The device that a thread or a task has chosen.

The choice lives in a context variable, so each task has its own. CUDA's device belongs to the thread, which
tasks share and leave in any order, so each thread also keeps a list of the holds on it.
"""

from __future__ import annotations

import sys
import threading
from contextlib import AbstractContextManager
from contextvars import ContextVar, Token
from typing import Any, Protocol

from oakum._native import CPU, bind_thread, restore_thread
from oakum.core.errors import InUse
from oakum.frameworks import follow, relies_on_a_context
from oakum.memory.parking import sleepers, wake


class HasOrdinal(Protocol):
    """What the modules below ``Device`` need of one."""

    _ordinal: int


choice: ContextVar[Any] = ContextVar("oakum.device", default=None)

Binding = tuple[object, AbstractContextManager[object] | None]
Entry = tuple[Token[Any], object, AbstractContextManager[object] | None]

#: With one GPU no framework can be on the wrong one, which saves asking them.
several_gpus = False


def enter(device: HasOrdinal) -> Entry:
    """Chooses a usable device, and wakes it, for synchronous code that calls ``leave`` in turn."""
    if sleepers and device._ordinal in sleepers:
        wake(device._ordinal, "guarded_call")
    undo = bind_thread(device._ordinal)
    follower = _follow(device, undo) if several_gpus else None
    return choice.set(device), undo, follower


def leave(entry: Entry) -> None:
    token, undo, follower = entry
    choice.reset(token)
    if follower is None:
        restore_thread(undo, relies_on_a_context())
    else:
        _unbind((undo, follower))


def _follow(device: HasOrdinal, undo: object) -> AbstractContextManager[object] | None:
    try:
        follower = None if device._ordinal == CPU else follow(device._ordinal)
        if follower is not None:
            follower.__enter__()
    except BaseException:
        restore_thread(undo, relies_on_a_context())
        raise
    return follower


def _bind(device: HasOrdinal) -> Binding:
    undo = bind_thread(device._ordinal)
    return undo, _follow(device, undo) if several_gpus else None


def _unbind(binding: Binding) -> None:
    undo, follower = binding
    try:
        if follower is not None:
            follower.__exit__(None, None, None)
    finally:
        restore_thread(undo, relies_on_a_context())


class _Hold:
    """A ``with device:`` block, or a ``use(device)``, which is no block."""

    __slots__ = ("binding", "device", "is_block", "task", "token")

    def __init__(self, device: HasOrdinal, task: Any, is_block: bool) -> None:
        self.device, self.task, self.is_block = device, task, is_block
        self.binding = _bind(device)
        self.token = choice.set(device)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.holds: list[_Hold] = []


_thread = _Thread()


def open_block(device: HasOrdinal) -> None:
    task = _running_task()
    _refuse_a_clash(device, task)
    _thread.holds.append(_Hold(device, task, is_block=True))


def close_block(device: HasOrdinal) -> None:
    holds, task = _thread.holds, _running_task()
    places = (at for at in reversed(range(len(holds))) if holds[at].is_block and holds[at].device is device)
    # A generator's block may be closed by another task than the one that opened it.
    place = max(places, key=lambda at: holds[at].task is task, default=None)
    if place is None:
        raise RuntimeError(
            f"A `with` block for {device} must end in the thread where it began. If it holds a `yield`, "
            "choose the device around each step instead."
        )
    block = holds[place]
    for later in reversed(holds[place + 1 :]):
        if later.task is block.task and not later.is_block:
            _release(later)
    _release(block)
    if block.task is task:
        choice.reset(block.token)


def hold_from_now_on(device: HasOrdinal) -> None:
    """Chooses until the thread or the task ends, or a block that is already open does."""
    holds, task = _thread.holds, _running_task()
    _refuse_a_clash(device, task)
    own = [hold for hold in holds if hold.task is task]
    hold = _Hold(device, task, is_block=False)
    if task is None and not any(earlier.is_block for earlier in own):
        return  # Nothing will ever undo it.
    holds.append(hold)
    if own and not own[-1].is_block:
        _release(own[-1])
    if task is not None and all(earlier.is_block for earlier in own):
        task.add_done_callback(_release_task)


def _release_task(task: object) -> None:
    for hold in reversed([hold for hold in _thread.holds if hold.task is task and not hold.is_block]):
        _release(hold)


def _release(hold: _Hold) -> None:
    holds = _thread.holds
    place = len(holds) - 1 if holds[-1] is hold else holds.index(hold)
    del holds[place]
    later = holds[place:]
    if later and later[0].device is hold.device:
        later[0].binding = hold.binding  # It changed nothing, and now has this one's change to undo.
        return
    for other in reversed(later):
        _unbind(other.binding)
    _unbind(hold.binding)
    for other in later:
        other.binding = _bind(other.device)


def _refuse_a_clash(device: HasOrdinal, task: object) -> None:
    if task is None or device._ordinal == CPU:
        return
    for hold in _thread.holds:
        if hold.task not in (None, task) and hold.device is not device and hold.device._ordinal != CPU:
            raise InUse(
                f"This task cannot choose {device} while another task on its thread holds {hold.device}, "
                "because CUDA has one device per thread. Do not await inside `with device:`, or give the "
                "work its own thread with asyncio.to_thread or a guarded function's acall.",
                device=device,
            )


def _running_task() -> Any:
    asyncio = sys.modules.get("asyncio")
    try:
        return asyncio and asyncio.current_task()
    except (RuntimeError, AttributeError):  # No loop runs here, or another thread is still importing it.
        return None
