"""A guard's counts."""

import os
import weakref
from dataclasses import dataclass

from oakum.recovery import scheduler


@dataclass(frozen=True, slots=True)
class GuardStats:
    """A call that has ended is in exactly one of ``gpu_calls``, ``cpu_calls`` and ``failures``."""

    gpu_calls: int = 0
    """Calls that returned from a GPU."""
    cpu_calls: int = 0
    """Calls that returned from the CPU."""
    retries: int = 0
    """Attempts made again, after emptying the caches or alone."""
    splits: int = 0
    """Times that a batch was halved."""
    failures: int = 0
    """Calls that raised, or were cancelled."""
    running: int = 0
    waiting: int = 0


class Tally:
    """It needs no lock: the interpreter changes threads only at a call or a loop, and no update spans one."""

    def __init__(self) -> None:
        self.calls: dict[scheduler.Request, None] = {}
        """Those that have begun and not ended."""
        self.counts = dict.fromkeys(("gpu_calls", "cpu_calls", "retries", "splits", "failures"), 0)
        _tallies.add(self)

    def end(self, call: scheduler.Request, outcome: str) -> None:
        """It is safe to repeat."""
        if call in self.calls:
            del self.calls[call]
            self.counts[outcome] += 1

    def snapshot(self) -> GuardStats:
        with scheduler.paused():
            calls, counts = [*self.calls], {**self.counts}
            waiting = sum(map(scheduler.is_waiting, calls))
        return GuardStats(**counts, running=len(calls) - waiting, waiting=waiting)


_tallies: weakref.WeakSet[Tally] = weakref.WeakSet()


def _forget_other_threads() -> None:
    for tally in _tallies:
        tally.calls.clear()


os.register_at_fork(after_in_child=_forget_other_threads)
