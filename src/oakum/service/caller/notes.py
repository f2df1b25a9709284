"""Passes on what workers and the supervisor report, and keeps the counts for ``health``."""

import contextlib
import sys
import time
import traceback
from collections import Counter

from oakum.core import events
from oakum.service import logs
from oakum.service.errors import containable
from oakum.service.health import LastFault
from oakum.service.messages import Log, Output, Problem

_FAULTS = {
    "ContextLost": "context_lost",
    "WorkerDied": "worker_died",
    "DeadlineExceeded": "deadline_exceeded",
}


class Notes:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.last_fault: LastFault | None = None

    def deliver(self, note: object) -> None:
        try:
            self._deliver(note)
        except containable():  # A broken log filter or callback must not stop the service.
            traceback.print_exc()

    def _deliver(self, note: object) -> None:
        if isinstance(note, Output):
            _write(note)
        elif isinstance(note, Log):
            logs.deliver(note)
        elif isinstance(note, events.Event):
            if (note.kind, note.reason) == ("retry", "load_failed"):
                self.last_fault = LastFault("load_failed", note.time, note.device, str(note.details["error"]))
            else:
                self.counts[note.kind] += 1
            events.publish(note)

    def record_fault(self, problem: Problem) -> None:
        self.counts["fault"] += 1
        self.last_fault = LastFault(_FAULTS[problem.kind], time.time(), problem.device, problem.text)


def _write(output: Output) -> None:
    stream = getattr(sys, output.stream)  # Looked up each time, since notebooks and tests replace it.
    with contextlib.suppress(AttributeError, OSError, ValueError):  # It is absent, broken or closed.
        encoding = getattr(stream, "encoding", None) or "utf-8"
        stream.write(output.text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
