"""Locks that another process cannot keep for ever, by forking or by holding on."""

import fcntl
import os
import threading
import time
import weakref
from collections.abc import Callable


class ProcessLock:
    """Reentrant, for signal handlers and finalizers. A forked child finds it free, whoever held it."""

    def __init__(self) -> None:
        self.here = threading.RLock()
        """This process's lock. Use it as ``with lock.here:``, which releases the one that it took."""
        _locks.add(self)


def lock_within(seconds: float, lock: Callable[[int, int], object], descriptor: int) -> bool:
    """Whether ``fcntl.flock`` or ``fcntl.lockf`` got the file to itself in time."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            lock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        except BlockingIOError:
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.001)


_locks: weakref.WeakSet[ProcessLock] = weakref.WeakSet()


def _start_afresh() -> None:
    for lock in _locks:
        lock.here = threading.RLock()


os.register_at_fork(after_in_child=_start_afresh)
