"""Turns calls, events and readings of memory into the records of the Chrome trace format.

Times are microseconds of the monotonic clock, which all processes share.
"""

import itertools
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping

from oakum.core import events, spans
from oakum.timeline.file import Record, TraceFile

# The categories of records.
CALL, REQUEST, EVENT, MEMORY, BOUNDS = "call", "request", "event", "memory", "bounds"

_LONGEST_TEXT = 2000


def now() -> int:
    return time.monotonic_ns() // 1000


class Scribe:
    """It never raises into the program that it records."""

    def __init__(self, file: TraceFile, on_event: Callable[[], None] = lambda: None) -> None:
        self._file, self._on_event = file, on_event
        self._numbers = itertools.count(1)
        self._named = threading.local()
        self._stop_events: Callable[[], None] | None = None

    def listen(self) -> None:
        self._stop_events = events.on_event(self.event)
        spans.listeners.append(self)

    def stop_listening(self) -> None:
        stop, self._stop_events = self._stop_events, None
        if stop is not None:
            stop()
            spans.listeners.remove(self)

    def call_began(self, name: str) -> None:
        self._write({"ph": "B", "cat": CALL, "name": name, "ts": now()})

    def call_ended(self, span: spans.CallSpan, outcome: str) -> None:
        details = {
            "outcome": outcome,
            "device": None if span.device is None else str(span.device),
            "waited_us": None if span.waited is None else round(span.waited * 1e6),
        }
        self._write({"ph": "E", "cat": CALL, "name": span.name, "ts": now(), "args": details})

    def request_ended(self, name: str, arrived: float, device: str | None, outcome: str, batch: int) -> None:
        # Requests overlap without nesting, which only the format's asynchronous records can show.
        shared = {"cat": REQUEST, "name": name, "id": f"{os.getpid()}.{next(self._numbers)}"}
        details = {"outcome": outcome, "device": device, **({"batch": batch} if batch else {})}
        self._write(
            {"ph": "b", **shared, "ts": int(arrived * 1e6), "args": details},
            {"ph": "e", **shared, "ts": now()},
        )

    def event(self, event: events.Event) -> None:
        details = {name: _plain(value) for name, value in event.details.items()}
        details |= {"kind": event.kind, "reason": event.reason, "device": event.device, "name": event.name}
        details |= {"request_id": event.request_id} if event.request_id else {}
        # It may have happened a moment ago, in another process.
        when = now() - round(max(0.0, time.time() - event.time) * 1e6)
        name = f"{event.kind}: {event.reason}"
        self._write({"ph": "i", "s": "p", "cat": EVENT, "name": name, "ts": when, "args": details})
        self._on_event()

    def counters(self, category: str, device: str, values: Mapping[str, int]) -> None:
        self._write({"ph": "C", "cat": category, "name": f"{device} {category}", "ts": now(), "args": values})

    def give_up(self, reason: str, text: str) -> None:
        """Says that the recording ends here: in the log, to callbacks, and in the file if it still can."""
        events.emit("record_stopped", None, "record", reason, text=text)
        self._file.stop()

    def _write(self, *records: Record) -> None:
        if not self._file.is_open:
            return
        place = {"pid": os.getpid(), "tid": threading.get_native_id()}
        if getattr(self._named, "place", None) != place:
            self._named.place = place
            records = (*_names(), *records)
        try:
            self._file.write(*({**record, **place} for record in records))
        except OSError as error:
            self.give_up("write_failed", f"The timeline ends here, and the program goes on: {error}")


def _names() -> list[Record]:
    program = os.path.basename(sys.argv[0] if sys.argv else "")
    return [
        {"ph": "M", "name": "process_name", "args": {"name": program if program[:1].isalnum() else "python"}},
        {"ph": "M", "name": "thread_name", "args": {"name": threading.current_thread().name}},
    ]


def _plain(value: object) -> object:
    if value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return str(value)[:_LONGEST_TEXT]
