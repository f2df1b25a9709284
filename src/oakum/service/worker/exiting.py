"""Ends a worker as a Python program ends, within a bounded time."""

import atexit
import contextlib
import gc
import io
import itertools
import os
import threading
import time
import weakref

# Python would wait for ever for a thread that is no daemon, and never get to the atexit functions.
_THREAD_SECONDS = 3.0
# By id, since a class need not be hashable.
_BUFFERED = {id(kind) for kind in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)}


def prepare() -> None:
    """In a new worker."""
    atexit.register(flush_files)  # First, so that it runs after the user's functions.
    # What the template's imports made, such as a temporary folder, is every worker's.
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        finalizer.atexit = False


def flush_files() -> None:
    """Python's own exit can lose what a file holds if that file is part of a cycle."""
    objects = gc.get_objects()  # Perhaps a million, so they are sifted with no Python loop.
    for each in itertools.compress(objects, map(_BUFFERED.__contains__, map(id, map(type, objects)))):
        with contextlib.suppress(OSError, ValueError, RuntimeError):  # It is broken, closed or in use.
            each.flush()


def begin(status: int) -> None:
    """Call it before letting ``SystemExit`` end the process. The supervisor kills one that takes too long."""
    threads_ended = threading.Event()
    atexit.register(threads_ended.set)

    def leave_threads_behind() -> None:
        time.sleep(_THREAD_SECONDS)
        if not threads_ended.is_set():
            atexit._run_exitfuncs()
            os._exit(status)

    flush_files()
    threading.Thread(target=leave_threads_behind, name="oakum-exit", daemon=True).start()
