"""The status page: shared memory in which the supervisor says how the service is, for every client to read.

So ``health`` never waits, a supervisor that is stuck shows, and after one has died its clients can still see
which requests had been given to workers.
"""

import bisect
import os
import time
import zlib
from collections.abc import Iterator

import msgspec

from oakum._native import HostMapping
from oakum.core import memfd
from oakum.service.protocol import MOST_SENT, Record, Rules, encode
from oakum.service.transport.channel import File

MOST_CLIENTS = 4096
#: Each of 4,096 workers may have a request beyond ``MOST_SENT``, and rows are freed a moment late.
MOST_RUNNING = MOST_SENT + 2 * 4096
#: The supervisor writes the time at least this often.
BEAT_SECONDS = 0.5
#: The upper bounds of the histograms' buckets, in seconds. One more has no bound.
BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)

#: The same for the sizes of batches.
SIZE_BUCKETS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512)

# The page's cells, which are doubles. Those from COMPLETED to the histograms outlast a supervisor.
BEAT, QUEUED, QUEUED_BYTES, RUNNING, CLIENTS, RUNNING_ROWS, LATEST = range(7)
COMPLETED, FAILED, FAULTS, RESTARTS, RETRIES, SPLITS, FALLBACKS, ISOLATIONS = range(7, 15)
#: Each histogram is a count for each bucket, and then the sum.
TIME_QUEUED = 15
TIME_RUNNING = TIME_QUEUED + len(BUCKETS) + 2
BATCH_SIZES = TIME_RUNNING + len(BUCKETS) + 2
BOUNDS: dict[int, tuple[float, ...]] = {
    TIME_QUEUED: BUCKETS,
    TIME_RUNNING: BUCKETS,
    BATCH_SIZES: SIZE_BUCKETS,
}
_COUNTS_END = BATCH_SIZES + len(SIZE_BUCKETS) + 2
#: For each client: the id of the last request that has been read, and whether answers to it are unsent.
CLIENT_ROWS = _COUNTS_END
# For each request that a worker has: its client and id, when it was sent, and when it arrived.
_RUNNING = CLIENT_ROWS + 2 * MOST_CLIENTS
_CELLS = _RUNNING + 4 * MOST_RUNNING
# Two copies of the summary follow, each after its size and checksum, so that one is always whole.
_SUMMARY_BYTES = 128 << 10
_SIZE = 8 * _CELLS + 2 * _SUMMARY_BYTES
_LONGEST_MESSAGE = 16_000


class FaultRecord(Record):
    kind: str
    time: float
    device: str | None
    message: str


class Summary(Record):
    """What changes when the workers do, and twice a second."""

    state: str = "starting"
    ok: bool = False
    reason: str | None = None
    is_settled: bool = False
    """Every worker and standby is ready."""
    version: int = 1
    devices: tuple[str, ...] = ()
    workers: list[tuple[int, str, str]] = []  # noqa: RUF012 - Each struct gets a copy.
    """The pid, device and role of each that is active or a standby."""
    worker_memory: list[tuple[int, int | None]] = []  # noqa: RUF012
    """For each of those, its bytes on the host and on its GPU."""
    pids: list[int] = []  # noqa: RUF012
    """Those of all workers, loading and exiting ones too."""
    memory: dict[str, tuple[int, int | None]] = {}  # noqa: RUF012
    """For each device, the bytes of shared weights that are on it, and the service's limit there."""
    methods: dict[str, Rules] = {}  # noqa: RUF012
    yields: dict[str, bool] | None = None
    """As in ``Ready``, once a worker has loaded."""
    last_fault: FaultRecord | None = None
    recent_faults: list[FaultRecord] = []  # noqa: RUF012
    cards: dict[str, tuple[str, int]] | None = None
    """Each GPU's UUID and size, for clients of ``oakum serve``, which may number them differently."""
    name: str = ""
    pid: int = 0
    """The owner's."""
    began: float = 0.0

    def note_fault(self, kind: str, device: str | None, message: str) -> None:
        self.last_fault = FaultRecord(kind, time.time(), device, message[:_LONGEST_MESSAGE])
        line = message.partition("\n")[0][:400]
        self.recent_faults = [*self.recent_faults[-9:], FaultRecord(kind, self.last_fault.time, device, line)]


_decode = msgspec.msgpack.Decoder(Summary).decode


class Page:
    def __init__(self, file: File) -> None:
        memory = memoryview(HostMapping(file.fd, 0, _SIZE, True))
        self.cells = memory[: 8 * _CELLS].cast("d")
        self._copies = [memory[8 * _CELLS + at :][:_SUMMARY_BYTES] for at in (0, _SUMMARY_BYTES)]
        self._cached = b"", Summary()

    def summary(self) -> Summary:
        """Do not change it."""
        for _ in range(100):  # It may be overwritten while it is being read.
            copy = self._copies[int(self.cells[LATEST])]
            if (header := bytes(copy[:8])) == self._cached[0]:
                break
            data = bytes(copy[8 : 8 + int.from_bytes(header[:4])])
            if data and zlib.crc32(data) == int.from_bytes(header[4:]):
                self._cached = header, _decode(data)
        return self._cached[1]

    def publish(self, summary: Summary) -> None:
        data, spare = encode(summary), 1 - int(self.cells[LATEST])
        self._copies[spare][: 8 + len(data)] = len(data).to_bytes(4) + zlib.crc32(data).to_bytes(4) + data
        self.cells[LATEST] = spare

    def note_supervisor_died(self, message: str) -> None:
        summary = msgspec.structs.replace(self.summary())
        summary.note_fault("worker_died", None, message)
        self.publish(summary)
        self.cells[FAULTS] += 1
        self.cells[RESTARTS] += 1

    def silence(self) -> float:
        """For how long the supervisor has not written. 0 while it is starting."""
        return self.cells[BEAT] and time.monotonic() - self.cells[BEAT]

    def observe(self, histogram: int, value: float) -> None:
        bounds = BOUNDS[histogram]
        self.cells[histogram + bisect.bisect_left(bounds, value)] += 1
        self.cells[histogram + len(bounds) + 1] += value

    def histogram(self, histogram: int) -> tuple[list[int], float]:
        """The count of each bucket alone, and the sum."""
        *counts, total = self.cells[histogram : histogram + len(BOUNDS[histogram]) + 2].tolist()
        return list(map(int, counts)), total

    def set_running(self, row: int, client: int, id: int, sent_at: float, arrived: float) -> None:
        cells, at = self.cells, _RUNNING + 4 * row
        cells[at + 1], cells[at + 2], cells[at + 3], cells[at] = id, sent_at, arrived, client

    def clear_running(self, row: int) -> None:
        self.cells[_RUNNING + 4 * row] = 0

    def running(self) -> Iterator[tuple[float, ...]]:
        """The client, id, time sent and time of arrival of each request that a worker has."""
        cells = self.cells[_RUNNING : _RUNNING + 4 * int(self.cells[RUNNING_ROWS])].tolist()
        return (tuple(cells[at : at + 4]) for at in range(0, len(cells), 4) if cells[at])


def create(name: str, earlier: Page | None) -> tuple[Page, File]:
    """For a supervisor that is about to start. It takes over the counts of the one before."""
    file = File(memfd.create("oakum-status"))
    os.ftruncate(file.fd, _SIZE)
    page, summary = Page(file), Summary(name=name, pid=os.getpid(), began=time.time())
    if earlier is not None:
        page.cells[COMPLETED:_COUNTS_END] = earlier.cells[COMPLETED:_COUNTS_END]
        old = earlier.summary()
        summary.version, summary.began, summary.recent_faults = old.version, old.began, old.recent_faults
        summary.last_fault = old.last_fault
    page.publish(summary)
    return page, file
