"""Spans: guarded calls and service requests, told to whoever is recording them.

Code on a hot path tests ``listeners`` first, and does nothing more while it is empty.
"""

import time
from typing import Protocol


class Listener(Protocol):
    """Its methods run in the thread of the call, and must not raise. Times are of the monotonic clock."""

    def call_began(self, name: str) -> None: ...
    def call_ended(self, span: "CallSpan", outcome: str) -> None: ...
    def request_ended(
        self, name: str, arrived: float, device: str | None, outcome: str, batch: int
    ) -> None: ...


listeners: list[Listener] = []

OK = "ok"


class CallSpan:
    """A block around a guarded call. ``device`` is where it last ran, and ``waited`` its time queueing."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.device: object = None
        self.waited: float | None = None
        self._listeners = list(listeners)  # One that starts meanwhile must not hear an end with no beginning.

    def __enter__(self) -> "CallSpan":
        for listener in self._listeners:
            listener.call_began(self.name)
        self._began = time.monotonic()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        for listener in self._listeners:
            listener.call_ended(self, _outcome(error))

    def admit(self, device: object) -> None:
        self.device, self.waited = device, time.monotonic() - self._began


def end_request(name: str, arrived: float, device: str | None, outcome: str, batch: int) -> None:
    for listener in list(listeners):
        listener.request_ended(name, arrived, device, outcome, batch)


def _outcome(error: BaseException | None) -> str:
    return OK if error is None else type(error).__name__
