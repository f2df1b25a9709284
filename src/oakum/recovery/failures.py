"""Decides what a failed attempt means, and remembers which contexts have died."""

import inspect
import os
import sys
import traceback
from dataclasses import dataclass, field

from oakum import _native
from oakum.core.classification import Fault, classify, may_hide_out_of_memory
from oakum.core.errors import ContextLost
from oakum.devices.device import Device
from oakum.memory import counted

# With less than this left, a library's vague error counts as out-of-memory. For a small card it is a
# twentieth. For a small limit it is a quarter, since one cuBLAS handle can take 64 MiB.
_NEARLY_FULL = 256 << 20

_NOTE = "Where it was raised (the frames were released, to free their memory):\n"
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


@dataclass(slots=True)
class Failure:
    """An attempt that ran out of GPU memory, or met a dead context."""

    fault: Fault
    error: BaseException
    device: Device
    verdict: str | None = None
    """What the driver says killed the context."""
    spoiled: str | None = None
    """The type of an argument that the attempt changed, so that the call could not run again."""
    tried: list[str] = field(default_factory=list)
    """The steps of the ladder that did not help."""

    def let_go(self) -> None:
        """Turns tracebacks into text, since their frames hold the attempt's arrays.

        Call it after the ``except`` block. An exception still being handled is the caller's, and is kept.
        """
        pending: list[BaseException | None] = [self.error]
        seen = {id(sys.exception()), id(None)}
        while pending:
            link = pending.pop()
            if link is None or id(link) in seen:
                continue
            seen.add(id(link))
            pending += [link.__cause__, link.__context__]
            if isinstance(link, BaseExceptionGroup):
                pending += link.exceptions
            _replace_traceback(link)


lost: dict[Device, Failure] = {}
"""The GPUs whose context has died, each with the first failure that showed it."""


def diagnose(error: Exception, device: Device) -> Failure | None:
    """None for an error that is not the guard's business."""
    fault = classify(error)
    if fault in (Fault.other, Fault.host_memory):
        return None
    if device.type == "cpu":
        return Failure(fault, error, device) if fault is Fault.out_of_memory else None
    if verdict := _native.context_fault(device._ordinal):
        failure = Failure(Fault.context_lost, error, device, verdict)
        lost.setdefault(device, failure)
        return failure
    if fault is Fault.suspect:
        hidden = may_hide_out_of_memory(error) and _is_nearly_full(device)
        return Failure(Fault.out_of_memory, error, device) if hidden else None
    # This context is healthy, so a dead one is another GPU's or another process's. Later calls may go on.
    return None if isinstance(error, ContextLost) else Failure(fault, error, device)


def _is_nearly_full(device: Device) -> bool:
    if device._ordinal not in _native.active_gpus():
        return False
    free, total = _native.device_memory(device._ordinal)
    if free < min(_NEARLY_FULL, total // 20):
        return True
    limit = _native.pool_limit(device._ordinal, total)
    if limit is None or not counted.binds_libraries():
        return False
    return _native.room(device._ordinal) < min(_NEARLY_FULL, limit // 4)


def _replace_traceback(error: BaseException) -> None:
    if error.__traceback__ is None:
        return
    steps = list(traceback.walk_tb(error.__traceback__))
    text = "".join(traceback.StackSummary.extract(iter(steps)).format()).rstrip()
    error.with_traceback(None)
    # Written straight into the instance, because some errors are frozen, and some are raised many times.
    notes = [note for note in getattr(error, "__notes__", ()) if not str(note).startswith(_NOTE)]
    vars(error)["__notes__"] = [*notes, _NOTE + text]
    # A log record may have kept the traceback. Clearing a generator's frame would close the generator.
    for frame, _ in steps:
        if not frame.f_code.co_flags & _RESUMABLE:
            try:
                frame.clear()
            except RuntimeError:  # It is still running.
                continue
            frame.f_locals  # noqa: B018 - Before Python 3.13 this refreshes a copy that clear() leaves.


os.register_at_fork(after_in_child=lost.clear)
