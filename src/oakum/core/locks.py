"""A lock for objects that a fork may copy."""

import os
import threading
import weakref


class ProcessLock:
    """Reentrant, for signal handlers and finalizers. A forked child finds it free, whoever held it."""

    def __init__(self) -> None:
        self.here = threading.RLock()
        """This process's lock. Use it as ``with lock.here:``, which releases the one that it took."""
        _locks.add(self)


_locks: weakref.WeakSet[ProcessLock] = weakref.WeakSet()


def _start_afresh() -> None:
    for lock in _locks:
        lock.here = threading.RLock()


os.register_at_fork(after_in_child=_start_afresh)
