"""The threads that run each ``acall``. Slots bound their number, so that an admitted call never lacks one.

A ``ThreadPoolExecutor`` will not do. Ctrl-C in its ``submit`` can leave a lock held, and from Python 3.12 it
loses count of its idle threads and keeps adding more.
"""

import _thread
import os
import threading
from collections.abc import Callable
from queue import SimpleQueue

_Work = Callable[[], object]
_Refusal = Callable[[RuntimeError], object]
_Inbox = SimpleQueue[_Work | None]
"""``None`` ends its thread."""

_EXITING = "An acall cannot begin while the interpreter is exiting."

_inboxes: set[_Inbox] = set()
_idle: list[_Inbox] = []
_is_exiting = False


def run_in_thread(work: _Work, refuse: _Refusal) -> None:
    """``refuse`` is called, from any thread, if there is none to spare. At exit both may be called."""
    if _is_exiting:
        refuse(RuntimeError(_EXITING))
        return
    try:
        inbox = _idle.pop()
    except IndexError:
        pass
    else:
        _hand_over(inbox, work, refuse)
        return
    try:
        # Ctrl-C in ``Thread.start`` can jam the new thread, and so the exit. A bare thread gets no signals.
        _thread.start_new_thread(_run_in_new_thread, (work, refuse))
    except RuntimeError as error:
        refuse(error)


def _run_in_new_thread(work: _Work, refuse: _Refusal) -> None:
    inbox = _Inbox()
    try:
        # Not a daemon: exit waits for its call, and for the threads that the call starts, which inherit this.
        threading.Thread(target=_serve, args=(inbox,), name="oakum-acall", daemon=False).start()
    except RuntimeError as error:
        refuse(error)
    else:
        _inboxes.add(inbox)
        _hand_over(inbox, work, refuse)


def _hand_over(inbox: _Inbox, work: _Work, refuse: _Refusal) -> None:
    if not _is_exiting:  # So its thread started in time to be waited for.
        inbox.put(work)
    if _is_exiting:  # Perhaps only since the last line, and then the work may lie behind the order to end.
        inbox.put(None)
        refuse(RuntimeError(_EXITING))


def _serve(inbox: _Inbox) -> None:
    while (work := inbox.get()) is not None:
        work()
        del work  # Its arguments' finalizers run before the thread is offered.
        _idle.append(inbox)


def _end_threads() -> None:
    global _is_exiting
    _is_exiting = True
    for inbox in _inboxes.copy():
        inbox.put(None)


def _forget_other_threads() -> None:
    _idle.clear()
    _inboxes.clear()


# As executors do. The threads are then joined before any atexit handler closes what their calls are using.
threading._register_atexit(_end_threads)  # type: ignore[attr-defined]
os.register_at_fork(after_in_child=_forget_other_threads)
