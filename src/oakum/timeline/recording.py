"""``record``."""

import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping

from oakum.core.classification import summarize
from oakum.core.events import Event
from oakum.core.sizes import format_size, parse_size
from oakum.timeline.file import TraceFile
from oakum.timeline.readings import Reader
from oakum.timeline.scribe import BOUNDS, MEMORY, Scribe, now

DEFAULT_MAX_SIZE = "1GiB"

_SECONDS_BETWEEN_READINGS = 0.02
_SMALLEST_MAX_SIZE = 1 << 16


@contextlib.contextmanager
def record(path: str | os.PathLike[str], *, max_size: int | str = DEFAULT_MAX_SIZE) -> Iterator[None]:
    """Writes a timeline of the block: each library's GPU memory, guarded calls, requests and events::

        with oakum.record("trace.json"):
            rank(photos)

    It covers every thread of this process, the workers of its services, and the calls of children that it
    forks. Open the file in Perfetto, or draw it with ``oakum plot``. One that a crash cuts short opens too.

    If the file passes ``max_size``, or the disk fills, the recording ends with a ``record_stopped`` event
    and the program goes on.
    """
    recording = Recording(path, max_size)
    try:
        recording.start()
        yield
    finally:
        recording.close()


class Recording:
    """Making one opens the file, and starts no thread."""

    def __init__(self, path: str | os.PathLike[str], max_size: int | str = DEFAULT_MAX_SIZE) -> None:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"record needs the path of a file, not {path!r:.80}.")
        self._max_size = parse_size("max_size", max_size)
        if self._max_size < _SMALLEST_MAX_SIZE:
            least = format_size(_SMALLEST_MAX_SIZE)
            raise ValueError(f"max_size must be at least {least}, not {format_size(self._max_size)}.")
        began = {"began": time.strftime("%Y-%m-%dT%H:%M:%S%z")}
        self._file = TraceFile.create(os.path.expanduser(path), _landmark("recording began", began))
        # Putting to this is safe in a signal handler, as setting a threading.Event is not.
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._scribe = Scribe(self._file, self._ring)
        self._written: dict[tuple[str, str], dict[str, int]] = {}
        self._thread: threading.Thread | None = None
        self._maker = os.getpid()
        self._is_closing = False

    @property
    def address(self) -> str:
        """What ``OAKUM_RECORDING`` must hold for another program to add its calls and events."""
        return self._file.address

    def start(self, ledger: str | None = None, news: Callable[[], Iterable[Event]] = tuple) -> None:
        """With a ``ledger``, the memory is that of the processes which share it, as are the ``news``."""
        self._scribe.listen()
        reader = Reader(ledger)
        if ledger is None:  # Before the block can change anything.
            self._take_reading(reader)
        thread = threading.Thread(target=self._watch, args=[reader, news], name="oakum-record", daemon=True)
        thread.start()
        self._thread = thread

    def close(self) -> None:
        try:
            if self._maker == os.getpid():
                self._is_closing = True
                self._wakeups.put(None)
                if self._thread is not None:
                    self._thread.join()
                with contextlib.suppress(OSError):
                    self._file.write(_landmark("recording ended", {}))
        finally:
            self._scribe.stop_listening()
            self._file.close()

    def _ring(self) -> None:
        """Memory is most worth reading just when something has happened."""
        if self._wakeups.empty():
            self._wakeups.put(None)

    def _watch(self, reader: Reader, news: Callable[[], Iterable[Event]]) -> None:
        try:
            while self._file.is_open:
                is_last = self._is_closing
                for event in news():
                    self._scribe.event(event)
                self._take_reading(reader)
                if is_last:
                    return
                with contextlib.suppress(queue.Empty):
                    self._wakeups.get(timeout=_SECONDS_BETWEEN_READINGS)
        except Exception as error:
            self._scribe.give_up("error", f"Memory could not be read: {summarize(error)}")
        self._scribe.stop_listening()

    def _take_reading(self, reader: Reader) -> None:
        for device, reading in reader.read().items():
            self._write_if_changed(BOUNDS, device, reading.bounds)
            for held in (*reading.spikes, reading.held):
                self._write_if_changed(MEMORY, device, held)
        if self._file.size() > self._max_size:
            text = f"The timeline has passed max_size, {format_size(self._max_size)}, and ends here."
            self._scribe.give_up("too_large", text)

    def _write_if_changed(self, category: str, device: str, values: Mapping[str, int]) -> None:
        before = self._written.get((category, device), {})
        # A viewer keeps showing a counter that is no longer named, so one that has gone is written as 0.
        after = {**dict.fromkeys(before, 0), **{name: size for name, size in values.items() if size}}
        if after != before:
            self._written[category, device] = after
            self._scribe.counters(category, device, after)


def _landmark(name: str, details: dict[str, str]) -> dict[str, object]:
    place = {"pid": os.getpid(), "tid": threading.get_native_id()}
    return {"ph": "i", "s": "g", "cat": "oakum", "name": name, "ts": now(), **place, "args": details}
