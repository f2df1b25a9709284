"""Turns the core's notices into events.

They arise inside other libraries' driver calls, where Python must not run, so the core writes them to a pipe.
"""

import atexit
import contextlib
import os
import threading

from oakum import _native
from oakum.core.events import emit
from oakum.core.locks import new_lock

_REASONS = {"spill": "no_room", "wake": "allocation", "ipc_refused": "adopted", "refused": "error"}

# Reentrant, because an event's callback may call something that delivers.
_lock = new_lock()
_pipe: tuple[int, int] | None = None
_unread = bytearray()


def listen() -> None:
    """Starts the thread that delivers notices, once. Until then the first of each kind goes to stderr."""
    global _pipe
    with _lock:
        if _pipe is None:
            _pipe = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
            threading.Thread(target=_watch, args=_pipe[:1], name="oakum-notices", daemon=True).start()
            _native.send_notices_to(_pipe[1])


def deliver() -> None:
    """Publishes every notice written so far."""
    if _pipe is None:
        return
    import json

    with _lock:
        with contextlib.suppress(BlockingIOError):
            while data := os.read(_pipe[0], 1 << 16):
                _unread.extend(data)
        while length := _unread.find(b"\n") + 1:
            notice = json.loads(_unread[:length].decode(errors="replace"))
            del _unread[:length]
            kind, index = notice["kind"], notice["device"]
            device = f"cuda:{index}" if index >= 0 else None
            emit(kind, device, "pool", _REASONS.get(kind, kind), bytes=notice["bytes"], text=notice["text"])


def _watch(descriptor: int) -> None:
    import select

    poller = select.poll()
    poller.register(descriptor, select.POLLIN)
    while poller.poll() == [(descriptor, select.POLLIN)]:
        deliver()


def _listen_afresh() -> None:
    """A forked child's notices must not reach its parent."""
    global _lock, _pipe
    inherited, _pipe, _lock = _pipe, None, new_lock()
    _unread.clear()
    if inherited is not None:
        listen()
        for descriptor in inherited:
            os.close(descriptor)


os.register_at_fork(after_in_child=_listen_afresh)
atexit.register(deliver)
