"""Locks that are never left held: not by Ctrl-C, by a fork, or by another process that holds on."""

import _thread
import fcntl
import os
import sys
import time
import weakref
from collections.abc import Callable


class _LockWithNoGap(_thread.RLock):  # type: ignore[misc]
    """Python 3.14 runs signal handlers after a built-in ``__enter__``, before the block is protected.

    It runs none after reading an attribute, or after returning from a Python function.
    """

    _taken = property(_thread.RLock.acquire)

    def __enter__(self) -> bool:  # type: ignore[override]
        return self._taken  # type: ignore[no-any-return]


#: Makes a reentrant lock, which ``with`` releases wherever Ctrl-C lands.
new_lock = _LockWithNoGap if sys.version_info[:2] == (3, 14) else _thread.RLock


class ProcessLock:
    """Reentrant, for signal handlers and finalizers. A forked child finds it free, whoever held it."""

    def __init__(self) -> None:
        self.here = new_lock()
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
        lock.here = new_lock()


os.register_at_fork(after_in_child=_start_afresh)
