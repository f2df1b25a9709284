"""The threads that unpickle futures' results and run their callbacks.

One does it all, in order. Another starts only while work is waiting behind something slow, such as an import.
"""

import contextlib
import queue
import threading
import time
from collections.abc import Callable

#: How long one job may hold up the others.
SLOW_SECONDS = 0.02

_MOST_THREADS = 64
_IDLE_SECONDS = 5.0


class Deliveries:
    """``add``, ``tend`` and ``finish`` are for one thread."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self.running: dict[int | None, Callable[[], None] | None] = {}
        """By thread."""
        self._threads: list[threading.Thread] = []
        self._taken_at = 0.0

    def add(self, job: Callable[[], None]) -> None:
        self._jobs.put(job)
        if not self._threads:
            self._start()

    def tend(self) -> bool:
        """Returns whether any job is waiting."""
        if self._jobs.empty():
            return False
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        is_held_up = all(self.running.values()) and time.monotonic() > self._taken_at + SLOW_SECONDS
        if is_held_up and len(self._threads) < _MOST_THREADS:
            self._start()
        return True

    def finish(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self.tend() and time.monotonic() < deadline:
            time.sleep(0.001)
        for _ in self._threads:
            self._jobs.put(None)
        for thread in self._threads:
            thread.join(max(0.0, deadline - time.monotonic()))

    def _start(self) -> None:
        self._taken_at = time.monotonic()
        thread = threading.Thread(
            target=self._run, args=[not self._threads], name="oakum-service", daemon=True
        )
        try:
            thread.start()
            self._threads.append(thread)
        except RuntimeError:  # The interpreter is exiting, or may have no more threads.
            with contextlib.suppress(queue.Empty):
                while not self._threads and (job := self._jobs.get_nowait()):
                    job()

    def _run(self, is_first: bool) -> None:
        me = threading.get_ident()
        self.running[me] = None
        with contextlib.suppress(queue.Empty):
            while job := self._jobs.get(timeout=None if is_first else _IDLE_SECONDS):
                self.running[me], self._taken_at = job, time.monotonic()
                job()
                self.running[me] = job = None
        del self.running[me]
