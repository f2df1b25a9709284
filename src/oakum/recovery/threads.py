"""The threads that run each ``acall``. Slots bound their number, so that an admitted call never lacks one.

A ``ThreadPoolExecutor`` will not do. Ctrl-C in its ``submit`` can leave a lock held, and from Python 3.12 it
loses count of its idle threads and keeps adding more.
"""

import os
import threading
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue

_Inbox = SimpleQueue[Callable[[], object]]

_idle: list[_Inbox] = []
_busy: set[_Inbox] = set()
_is_exiting = False


def run_in_thread(work: Callable[[], object]) -> None:
    """Raises ``RuntimeError`` if the interpreter is exiting, or has no thread to spare."""
    if _is_exiting:
        raise RuntimeError("An acall cannot begin while the interpreter is exiting.")
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = _Inbox()
        threading.Thread(target=_serve, args=(inbox,), name="oakum-acall", daemon=True).start()
    _busy.add(inbox)
    inbox.put(work)


def _serve(inbox: _Inbox) -> None:
    while True:
        inbox.get()()  # No name keeps it, so its arguments' finalizers have run before the thread is offered.
        _busy.discard(inbox)
        _idle.append(inbox)


def _wait_for_running_calls() -> None:
    global _is_exiting
    _is_exiting = True
    for inbox in _busy.copy():
        ended = SimpleQueue[None]()
        inbox.put(partial(ended.put, None))
        ended.get()


def _forget_other_threads() -> None:
    _idle.clear()
    _busy.clear()


# As executors do. It runs before every atexit handler, which might close what the calls are using.
threading._register_atexit(_wait_for_running_calls)  # type: ignore[attr-defined]
os.register_at_fork(after_in_child=_forget_other_threads)
