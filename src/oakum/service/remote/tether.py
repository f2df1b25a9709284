"""A client's tie to ``oakum serve``: it gets the supervisor's wire, reports counts, and hears of a drain."""

import contextlib
import importlib
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable

from oakum.core.errors import Unavailable
from oakum.core.locks import new_lock
from oakum.service.caller.connection import Connection
from oakum.service.caller.dispatcher import Limits
from oakum.service.messages import Rules
from oakum.service.remote.channel import Channel, greet
from oakum.service.remote.framing import BadFrame, encode
from oakum.service.wire import adopt

_REPORT_SECONDS = 0.2
# Reports in the time after which the gateway drops a client that has said nothing.
_PULSES = 10


class Tether:
    """The ``Source`` of one connection. Raises ``Unavailable`` if it cannot greet the service."""

    is_owner = False

    def __init__(self, path: str) -> None:
        self._path = path
        self._lock = new_lock()
        self._connection: Connection | None = None
        self._reported: Counter[str] = Counter()
        self._load = (0, 0)
        self._number = self._reports = 0
        self._server: str | None = None
        self._stall_seconds = self._spoke_at = 0.0
        self._timeline: str | None = None
        self._leave_timeline: Callable[[], None] | None = None
        self._channel, self.limits = self._greet()

    def start(self, connection: Connection) -> None:
        self._connection = connection
        self._watch()
        if self._timeline is not None:  # By name, since the timeline is built on the service.
            guests = importlib.import_module("oakum.timeline.guests")
            self._leave_timeline = guests.join(self._timeline, self.limits.name)

    def flush(self) -> tuple[int, int, int]:
        """Reports now. Returns this client's number, its count of reports, and the time of its status."""
        with contextlib.suppress(OSError):
            self._report(self._channel, always=False)
        status = connection.status if (connection := self._connection) else None
        return self._number, self._reports, status.changed_at if status else 0

    def was_dropped(self) -> bool:
        """For a call just after this process was frozen, which may come before its threads have heard."""
        return time.monotonic() - self._spoke_at >= self._stall_seconds and self._channel.has_ended()

    def connect(self) -> socket.socket:
        if self._channel.descriptor is None:  # The first wire has been used, and has ended.
            if self.was_dropped() and self._connection and not self._connection.exchange.dispatcher.requests:
                raise OSError("no request is waiting")  # So it is no fault, and the next call connects anew.
            self._hang_up()
            try:
                self._channel, _ = self._greet()
            except Unavailable as error:
                raise OSError(str(error)) from error
            self._watch()
        descriptor, self._channel.descriptor = self._channel.descriptor, None
        assert descriptor is not None
        return adopt(descriptor)

    def reap(self, *, kill: bool = False) -> str:
        if self.was_dropped():
            return f"has let go of this process, which was frozen for over {self._stall_seconds:g} s"
        return "is out of this process's reach"

    def disown(self) -> None:
        self._channel.close()
        self._stop_recording()

    def close(self) -> None:
        self._hang_up()
        self._connection = None
        self._stop_recording()

    def _stop_recording(self) -> None:
        leave, self._leave_timeline = self._leave_timeline, None
        if leave is not None:
            leave()

    def _greet(self) -> tuple[Channel, Limits]:
        channel, welcome = greet(self._path, "call")
        if channel.descriptor is None:
            channel.close()
            raise Unavailable("This process has too many open files. Raise the limit with `ulimit -n`.")
        if self._server not in (None, welcome["server"]):
            channel.close()
            raise Unavailable("Another server has taken its place, and may have another model.")
        self._server, self._timeline = welcome["server"], welcome["timeline"]
        self._stall_seconds, self._spoke_at = welcome["stall"], time.monotonic()
        self._number, self._reports = welcome["number"], 0
        fallback = frozenset(welcome["fallback"])
        rules = Rules(welcome["wait"], fallback, welcome["slots"], welcome["cpu_slots"], None)
        limits = Limits(welcome["name"], rules, welcome["queue"], welcome["queue_bytes"], welcome["timeout"])
        return channel, limits

    def _hang_up(self) -> None:
        """The channel's thread closes it, so that its descriptor is not reused under that thread."""
        self.flush()
        with self._lock, contextlib.suppress(OSError):
            self._channel.socket.shutdown(socket.SHUT_RDWR)

    def _watch(self) -> None:
        threading.Thread(target=self._run, args=(self._channel,), name="oakum-tether", daemon=True).start()

    def _run(self, channel: Channel) -> None:
        with contextlib.suppress(OSError, BadFrame):  # The wire ends too, and the connection acts on that.
            while True:
                try:
                    if channel.receive(_REPORT_SECONDS) is None:
                        break
                    if connection := self._connection:  # The gateway only ever says to leave.
                        connection.close_soon()
                except TimeoutError:
                    pass
                silence = time.monotonic() - self._spoke_at
                self._report(channel, always=silence >= self._stall_seconds / _PULSES)
        with self._lock:
            channel.socket.close()

    def _report(self, channel: Channel, *, always: bool) -> None:
        """Sends the load now, and what has been counted since the last report."""
        if (connection := self._connection) is None:
            return
        exchange = connection.exchange
        with self._lock:
            events, links = exchange.notes.counts, list(exchange.dispatcher.links.values())
            running = sum(bool(link.sent) and not link.is_taken() for link in links)
            load = max(0, len(exchange.dispatcher.requests) - running), running
            counts = Counter(
                completed=exchange.completed,
                failed=exchange.failed,
                retries=events["retry"],
                splits=events["split"],
                fallbacks=events["fallback"],
            )
            if not always and (counts, load) == (self._reported, self._load):
                return
            frame = encode("report", queued=load[0], running=load[1], **(counts - self._reported))
            try:
                channel.send(frame, seconds=0)  # So small a frame goes whole, or not at all.
            except TimeoutError:
                return
            self._reported, self._load, self._reports = counts, load, self._reports + 1
            self._spoke_at = time.monotonic()
