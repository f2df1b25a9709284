"""What ``Service.health`` returns."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class WorkerHealth:
    """A worker that has loaded. ``role`` is ``"active"`` or ``"standby"``."""

    pid: int
    device: str
    role: str


@dataclass(frozen=True, slots=True)
class LastFault:
    """``kind`` is ``"context_lost"``, ``"worker_died"``, ``"deadline_exceeded"`` or ``"load_failed"``.

    A client that gets no answer from its server says ``"unreachable"``.
    """

    kind: str
    time: float
    device: str | None
    message: str


@dataclass(frozen=True, slots=True)
class Health:
    """A service at one moment. ``dataclasses.asdict`` makes it JSON.

    A ``Service`` counts this process's requests, and a client of ``oakum serve`` those of every client.
    """

    state: str
    """``starting``, ``ready``, ``degraded``, ``asleep``, ``failed`` or ``closed``."""
    ok: bool
    """True when ready, degraded or asleep."""
    workers: tuple[WorkerHealth, ...]
    """Each loaded worker's ``pid``, ``device`` and ``role``, which is ``active`` or ``standby``."""
    queued: int
    """Requests that are waiting now."""
    running: int
    """Requests that are running now."""
    completed: int
    """Requests that returned."""
    failed: int
    """Requests that were accepted and then raised."""
    faults: int
    """Dead contexts, deaths and missed deadlines."""
    restarts: int
    """Workers that were replaced, for any reason."""
    retries: int
    """Attempts that were made again."""
    splits: int
    """Times that a batch was halved."""
    fallbacks: int
    """Requests that were sent to the CPU."""
    shared_bytes: int
    """The size of the shared weights, over all devices."""
    last_fault: LastFault | None
    """Its ``kind``, ``time``, ``device`` and ``message``."""


def without_workers(state: str, last_fault: LastFault | None = None) -> Health:
    """For a service that is ``asleep`` or ``closed``, and has no counts to give."""
    return Health(state, state == "asleep", (), 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, last_fault)
