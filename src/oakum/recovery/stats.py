"""A guard's counts."""

import os
import threading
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
    def __init__(self) -> None:
        self.calls: set[scheduler.Request] = set()
        """Those that have begun and not ended."""
        self._counts = dict.fromkeys(("gpu_calls", "cpu_calls", "retries", "splits", "failures"), 0)
        self._lock = threading.RLock()
        _tallies.add(self)

    def count(self, name: str) -> None:
        with self._lock:
            self._counts[name] += 1

    def end(self, call: scheduler.Request, outcome: str) -> None:
        """It is safe to repeat."""
        with self._lock:
            if call in self.calls:
                self._counts[outcome] += 1
                self.calls.remove(call)

    def snapshot(self) -> GuardStats:
        with self._lock:
            calls = list(self.calls)
            waiting = sum(map(scheduler.is_waiting, calls))
            return GuardStats(**self._counts, running=len(calls) - waiting, waiting=waiting)


_tallies: weakref.WeakSet[Tally] = weakref.WeakSet()


def _forget_other_threads() -> None:
    for tally in _tallies:
        tally._lock = threading.RLock()
        tally.calls.clear()


os.register_at_fork(after_in_child=_forget_other_threads)
