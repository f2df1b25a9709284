"""Turns the core's notices into events.

They arise inside other libraries' driver calls, where Python must not run, so the core writes them to a pipe.
"""

import atexit
import contextlib
import os
import threading
from typing import Any

from oakum import _native
from oakum.core.errors import OakumError
from oakum.core.events import Event, publish
from oakum.core.locks import new_lock
from oakum.memory import caches

_REASONS = {
    "spill": "no_room",
    "ipc_refused": "adopted",
    "refused": "error",
    "stay": "cannot_leave",
    "wait": "no_room",
    "no_room": "neighbours",
    "lost": "restore_failed",
    "no_neighbours": "folder",
}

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
            line = _unread[:length]
            del _unread[:length]
            notice = json.loads(line.decode(errors="replace"))
            if notice["kind"] == "trim":
                _trim()
            else:
                publish(as_event(notice))


def as_event(notice: dict[str, Any]) -> Event:
    kind, index = notice["kind"], notice["device"]
    details = {"bytes": notice["bytes"], "text": notice["text"]}
    if notice["seconds"]:
        details["seconds"] = notice["seconds"]
    reason = notice["reason"] or _REASONS.get(kind, kind)
    return Event(kind, notice["time"], f"cuda:{index}" if index >= 0 else None, "pool", reason, details)


def _trim() -> None:
    """The process is about to leave the card, or a neighbour needs room."""
    with contextlib.suppress(OakumError, RuntimeError):  # It has begun to use the GPU again.
        for index in _native.active_gpus():
            caches.empty_cache(index)
    _native.note_trimmed()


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
