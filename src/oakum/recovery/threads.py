"""The threads that run each ``acall``. Slots bound their number, so that an admitted call never lacks one.

A ``ThreadPoolExecutor`` will not do. Ctrl-C in its ``submit`` can leave a lock held, and from Python 3.12 it
loses count of its idle threads and keeps adding more.
"""

import _thread
import os
import sys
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
# Has an entry once one of this process's threads is waiting for the exit.
_watching: dict[int, _Inbox] = {}


def run_in_thread(work: _Work, refuse: _Refusal) -> None:
    """``refuse`` is called, from any thread, if there is none to spare. At exit both may be called."""
    if _is_exiting or sys.is_finalizing():
        refuse(RuntimeError(_EXITING))
        return
    try:
        # One call with no bytecode inside, so that Ctrl-C cannot take a thread and then give it no work.
        list(map(SimpleQueue.put, map(list.pop, [_idle]), [work]))
    except IndexError:
        pass
    else:
        if _is_exiting:  # Only since the first line, and then the work may lie behind the order to end.
            refuse(RuntimeError(_EXITING))
        return
    try:
        # Ctrl-C in ``Thread.start`` can jam the new thread, and so the exit. A bare thread gets no signals.
        _thread.start_new_thread(_run_in_new_thread, (work, refuse))
    except RuntimeError as error:
        refuse(error)


def _run_in_new_thread(work: _Work, refuse: _Refusal) -> None:
    inbox = _Inbox()
    try:
        if not threading.main_thread().is_alive():
            raise RuntimeError(_EXITING)
        if _watching.setdefault(os.getpid(), inbox) is inbox:
            _thread.start_new_thread(_end_threads_at_exit, ())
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


def _end_threads_at_exit() -> None:
    """The main thread counts as ended before the others are joined, and those before any atexit handler."""
    global _is_exiting
    threading.main_thread().join()
    _is_exiting = True
    for inbox in _inboxes.copy():
        inbox.put(None)


def _forget_other_threads() -> None:
    _watching.clear()
    _idle.clear()
    _inboxes.clear()


os.register_at_fork(after_in_child=_forget_other_threads)
