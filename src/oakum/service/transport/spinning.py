"""Waking a process takes longer than a trivial request, so one whose events come close together polls."""

import os
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


class Spinner:
    def __init__(self, seconds: float) -> None:
        """It polls for at most so long, and only after waits that were no longer."""
        self._seconds, self._short_waits = seconds, 0

    def wait(self, poll: Callable[[float], T], timeout: float) -> T:
        """``timeout`` is in ``poll``'s own unit."""
        soon = time.monotonic() + self._seconds
        # A slow request is followed at once by the next, so one short wait shows nothing.
        while self._short_waits > 1 and timeout > 0 and time.monotonic() < soon:
            if ready := poll(0):
                return ready
            os.sched_yield()
        ready = poll(timeout)
        if timeout > 0:
            self._short_waits = self._short_waits + 1 if time.monotonic() < soon else 0
        return ready
