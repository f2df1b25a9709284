"""Adds a client's requests to the timeline of ``oakum serve --record``, which none of them passes through."""

from collections.abc import Callable

from oakum.core import spans
from oakum.timeline.file import TraceFile
from oakum.timeline.scribe import Scribe


class _Guest(Scribe):
    """The server has the events already, and the client's other work is not the server's to record."""

    def __init__(self, file: TraceFile, service: str) -> None:
        super().__init__(file)
        self._service = service

    def call_began(self, name: str) -> None:
        pass

    def call_ended(self, span: spans.CallSpan, outcome: str) -> None:
        pass

    def request_ended(self, name: str, arrived: float, device: str | None, outcome: str) -> None:
        if f"{name}.".startswith(f"{self._service}."):
            super().request_ended(name, arrived, device, outcome)


def join(address: str, service: str) -> Callable[[], None] | None:
    """Returns a function that leaves again, or None if the recording is over or cannot be reached."""
    if (file := TraceFile.join(address)) is None:
        return None
    guest = _Guest(file, service)
    spans.listeners.append(guest)

    def leave() -> None:
        spans.listeners.remove(guest)
        file.leave()

    return leave
