"""Events: everything that Oakum does to keep a program going is logged and passed to callbacks."""

import atexit
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from oakum.core.locks import new_lock

if TYPE_CHECKING:
    import logging

# Of each kind of event on each device, so many are logged in a window, and the rest are summed up at its end.
_LINES_PER_WINDOW = 5
_WINDOW_SECONDS = 60.0

# These cost some time and change nothing else. The rest change where or how work is done, and are warnings.
_ROUTINE_KINDS = frozenset({"retry", "sleep", "wake", "leave", "return", "unload", "make_room"})


@dataclass(frozen=True, slots=True)
class Event:
    """One thing that Oakum did, such as a ``"retry"``, a ``"split"`` or a ``"fallback"``.

    ``time`` is in seconds since the epoch, ``device`` is text such as ``"cuda:0"``, ``name`` is the function
    or service concerned, and ``reason`` is a short fixed word such as ``"out_of_memory"``, fit for a
    metric's label. ``details`` holds plain values, so an event pickles and converts to JSON.
    ``request_id`` is that of the service's request which it is about, if there is just one.
    """

    kind: str
    time: float
    device: str | None
    name: str
    reason: str
    details: dict[str, object] = field(default_factory=dict, hash=False)
    request_id: str | None = None

    def __str__(self) -> str:
        place = f" on {self.device}" if self.device else ""
        details = "".join(f", {key}={value!r}" for key, value in self.details.items())
        details += f", request_id={self.request_id!r}" if self.request_id else ""
        return f"{self.name}: {self.kind}{place} ({self.reason}{details})"


@dataclass(slots=True)
class _Window:
    end: float
    seen: int = 0


_Topic = tuple[str, str | None]

# Reentrant, because a signal handler or a finalizer may emit while its thread is already in here.
_lock = new_lock()
_callbacks: dict[object, Callable[[Event], object]] = {}
_windows: dict[_Topic, _Window] = {}
_timer: threading.Timer | None = None
"""For the next window that ends with lines held back. One serves all, however many GPUs are in trouble."""


def on_event(callback: Callable[[Event], object]) -> Callable[[], None]:
    """Passes every later event to ``callback``, and returns a function that stops doing so::

        stop = oakum.on_event(lambda event: counter.labels(event.kind, event.reason).inc())

    It runs in the thread where the event happened, so keep it short. If it raises, the error is logged
    and the work goes on.
    """
    if not callable(callback):
        raise TypeError(f"on_event needs a function that takes an Event, not {callback!r}.")
    key = object()
    with _lock:
        _callbacks[key] = callback

    def stop() -> None:
        with _lock:
            _callbacks.pop(key, None)

    return stop


def emit(kind: str, device: object, name: str, reason: str, **details: object) -> None:
    """Publishes something that has just happened in this process."""
    publish(Event(kind, time.time(), None if device is None else str(device), name, str(reason), details))


def publish(event: Event) -> None:
    """Logs an event, which may come from another process, and passes it to the callbacks."""
    with _lock:
        callbacks = list(_callbacks.values())
    if _may_log((event.kind, event.device)):
        _logger().log(_level(event.kind), "%s", event)
    for callback in callbacks:
        try:
            callback(event)
        except Exception:
            if _may_log(("failed callback", None)):
                _logger().exception("The event callback %r failed.", callback)


def _logger() -> "logging.Logger":
    import logging  # Slow to import, and most runs have no event.

    return logging.getLogger("oakum")


def _level(kind: str) -> int:
    import logging

    return logging.INFO if kind in _ROUTINE_KINDS else logging.WARNING


def _may_log(topic: _Topic) -> bool:
    now = time.monotonic()
    with _lock:
        window = _windows.get(topic)
        # A window that has held lines back stays until its timer has said so.
        if window is None or (now >= window.end and window.seen <= _LINES_PER_WINDOW):
            window = _windows[topic] = _Window(now + _WINDOW_SECONDS)
        window.seen += 1
        seen = window.seen
    if seen == _LINES_PER_WINDOW + 1:
        _sum_up_later()
    return seen <= _LINES_PER_WINDOW


def _sum_up_later() -> None:
    global _timer
    # Registered now, after logging's own hook, so that it runs while the handlers are still open.
    atexit.unregister(_sum_up_all)
    atexit.register(_sum_up_all)
    with _lock:
        if _timer is not None:
            _timer.cancel()
        ends = [window.end for window in list(_windows.values()) if window.seen > _LINES_PER_WINDOW]
        if not ends:
            return
        timer = _timer = threading.Timer(min(ends) - time.monotonic(), _sum_up_ended)
    timer.name, timer.daemon = "oakum-log-summary", True
    try:
        timer.start()
    except RuntimeError:  # The interpreter is exiting, or has no thread to spare.
        _sum_up_all()


def _sum_up_ended() -> None:
    for topic, window in list(_windows.items()):
        if time.monotonic() >= window.end:
            _sum_up(topic)
    _sum_up_later()


def _sum_up(topic: _Topic) -> None:
    with _lock:
        window = _windows.pop(topic, None)
    if window is not None and window.seen > _LINES_PER_WINDOW:
        kind, device = topic
        _logger().log(
            _level(kind),
            "Left out of the log: %d more of %r%s. Callbacks of oakum.on_event get every event.",
            window.seen - _LINES_PER_WINDOW,
            kind,
            f" on {device}" if device else "",
        )


def _sum_up_all() -> None:
    for topic in list(_windows):
        _sum_up(topic)


def _start_afresh() -> None:
    global _lock, _timer
    _lock, _timer = new_lock(), None
    _windows.clear()


os.register_at_fork(after_in_child=_start_afresh)
