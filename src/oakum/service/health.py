"""What ``Service.health`` returns."""

import time
from dataclasses import dataclass, field

from oakum.service import status

# A supervisor that has been silent for so long is keeping no timeouts, and is about to be replaced.
_SILENT_SECONDS = 2.0


@dataclass(frozen=True, slots=True)
class WorkerHealth:
    """A worker that has loaded. ``role`` is ``"active"`` or ``"standby"``."""

    pid: int
    device: str
    role: str
    host_memory: int = field(default=0, compare=False)
    """Its resident bytes, less files and shared memory. They are read twice a second."""
    gpu_memory: int | None = field(default=None, compare=False)
    """What it has allocated, less shared weights and its context. None under ``oakum run``."""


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

    It covers the requests of every client.
    """

    state: str
    """``starting``, ``ready``, ``degraded``, ``asleep``, ``failed`` or ``closed``."""
    ok: bool
    """True when ready, degraded or asleep, and through a wake, a restart and a reload."""
    workers: tuple[WorkerHealth, ...]
    """Each loaded worker's ``pid``, ``device``, ``role``, ``host_memory`` and ``gpu_memory``."""
    queued: int
    """Requests that are waiting now."""
    running: int
    """Requests that workers have now, those of their next batches too."""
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
    version: int = 1
    """1, and one more for each reload."""
    oldest_running: float | None = None
    """For how many seconds the longest of the running requests has been running."""
    reason: str | None = None
    """Why it is degraded or has failed."""
    batches: int = 0
    """Batches that gave answers."""
    batch_size: float | None = None
    """Their mean number of requests."""
    isolations: int = 0
    """Times that requests which had failed together were run again apart."""


def read(page: status.Page, unread: int = 0, state: str | None = None) -> Health:
    """``unread`` is how many requests the supervisor has yet to see. ``state`` overrides the page's."""
    summary, cells = page.summary(), page.cells
    if state is None and page.silence() > _SILENT_SECONDS:
        state = "starting"
    sent_at = min((row[2] for row in page.running()), default=None)
    fault, (counts, batched) = summary.last_fault, page.histogram(status.BATCH_SIZES)
    return Health(
        state or summary.state,
        summary.ok and state is None,
        tuple(
            WorkerHealth(*worker, *memory)
            for worker, memory in zip(summary.workers, summary.worker_memory, strict=True)
        ),
        int(cells[status.QUEUED]) + unread,
        int(cells[status.RUNNING]),
        int(cells[status.COMPLETED]),
        int(cells[status.FAILED]),
        int(cells[status.FAULTS]),
        int(cells[status.RESTARTS]),
        int(cells[status.RETRIES]),
        int(cells[status.SPLITS]),
        int(cells[status.FALLBACKS]),
        shared_bytes=sum(size for size, _ in summary.memory.values()),
        last_fault=LastFault(fault.kind, fault.time, fault.device, fault.message) if fault else None,
        version=summary.version,
        oldest_running=sent_at and max(0.0, time.monotonic() - sent_at),
        reason=None if state else summary.reason,
        batches=sum(counts),
        batch_size=batched / sum(counts) if any(counts) else None,
        isolations=int(cells[status.ISOLATIONS]),
    )


def without_workers(state: str, last_fault: LastFault | None = None) -> Health:
    """For a service that is ``asleep`` or ``closed``, and has no counts to give."""
    return Health(state, state == "asleep", (), 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, last_fault)
