"""One process's requests to one service: sending them, and waiting for them.

Nothing here holds a lock while it changes shared state. Each step is one atomic operation on a dict or a
deque, so Ctrl-C, a signal handler and a finalizer may all break in anywhere.
"""

import contextlib
import contextvars
import itertools
import math
import select
import socket
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from oakum.core.errors import Unavailable
from oakum.core.locks import new_lock
from oakum.core.spans import end_request, listeners
from oakum.service import greeting, logs, status, tracing
from oakum.service.client.connection import Connection
from oakum.service.client.deliveries import Deliveries
from oakum.service.client.origin import Origin, Owner
from oakum.service.client.request import BlockingRequest, Outcome, Request
from oakum.service.client.stream import PAUSE_SECONDS, StreamRequest
from oakum.service.protocol import (
    Answer,
    Block,
    Blocked,
    Cancel,
    Extras,
    Failed,
    Plan,
    Problem,
    Raised,
    Submit,
    Submits,
    encode,
)
from oakum.service.transport.blocks import INLINE, size_of
from oakum.service.transport.channel import LARGEST_PACKET, pair
from oakum.service.transport.inbox import Inbox
from oakum.service.transport.outbox import Outbox

_PEEK = int(socket.MSG_PEEK)
# How often a thread that reads its own answer checks that the reader has not taken over.
_LOOK_MS = 250
# Deferred requests leave in groups of so many, so that the supervisor works on some while more are made.
_MOST_DEFERRED = 16
# Copying larger arguments takes so long that a request should not wait for the next one's.
_LARGEST_DEFERRED = 1 << 20
# Ample for the rest of a `Submit`.
_ENVELOPE = 512


class Session:
    run_reader: "weakref.WeakMethod[Callable[[], None]]"
    """Starts the thread that reads whatever no caller reads for itself."""

    def __init__(self, origin: Origin) -> None:
        self.origin, self.name = origin, origin.name
        self.plan: Plan | None = getattr(origin, "plan", None)
        """That of the latest service."""
        self.connection: Connection | None = None
        """The one that takes new requests."""
        self.connections: dict[int, Connection] = {}
        """By descriptor. Those to servers that are draining are here too."""
        self._opened: weakref.WeakSet[Connection] = weakref.WeakSet()
        self.held: deque[Request] = deque()
        """Requests that the reader is to send."""
        self.deferred: dict[Request, int] = {}
        """Requests that are to leave in one packet, with the next that is sent, and their threads."""
        self.streams: dict[StreamRequest, None] = {}
        self.undelivered: dict[Request, None] = {}
        self.refusal: str | None = None
        """Why it takes no more requests."""
        self.inbox, self.outbox, self.deliveries = Inbox(), Outbox(), Deliveries()
        self.chores: deque[Callable[[], None]] = deque()
        """For the reader."""
        self.reader: int | None = None
        self.is_reading = False
        self.direct: BlockingRequest | None = None
        """The request whose own thread is reading the socket. That saves waking a second thread."""
        self.poller: select.epoll | None = None
        self.ended = threading.Event()
        self._wakeup: Any = None
        self._connecting = new_lock()
        self._levels = logs.Levels()
        self._ids = itertools.count(1)
        self._label = f"The arguments of {self.name}"

    # Connecting

    def connect(self, seconds: float = greeting.PATIENCE) -> Connection:
        """Raises ``NotYet`` or ``Unavailable``."""
        if not self._connecting.acquire(timeout=seconds):
            raise greeting.NotYet(f"The service at {self.name} did not answer in {greeting.PATIENCE:g} s.")
        try:
            if self.ended.is_set():
                raise Unavailable(self.refusal)
            if (connection := self.connection) is None:
                connection = self.origin.connect()
                self.start_reader()
                assert self.poller is not None
                self.connections[connection.socket.fileno()] = connection
                self._opened.add(connection)
                self.plan, self.connection = connection.plan, connection
                # Last, since the reader may then end it.
                self.poller.register(connection.socket, select.EPOLLIN)
            return connection
        finally:
            self._connecting.release()

    def start_reader(self) -> None:
        with self._connecting:
            if self.poller is None and not self.ended.is_set():
                poller, (self._wakeup, self.wakeups) = select.epoll(), pair()
                poller.register(self.wakeups.fd, select.EPOLLIN)
                self.poller = poller
                if run := self.run_reader():
                    run()

    def wake(self) -> None:
        # It may not have started, may have ended, or may be due to wake.
        with contextlib.suppress(AttributeError, OSError):
            self._wakeup.send(b"!")

    def soon(self, chore: Callable[[], None]) -> None:
        self.chores.append(chore)
        self.wake()

    def post(self, connection: Connection, message: Any, files: Any = ()) -> None:
        if connection.post(message, files):
            self.wake()

    def end(self) -> None:
        """Once nothing will be read again."""
        self._release_files()
        self.origin.close()
        self.reader = None
        self.ended.set()
        self.fail_held()

    def disinherit(self) -> None:
        """In a forked child, to which no answer will come."""
        problem = Problem("Unavailable", f"{self.name} was called in the parent of this process.")
        self.refusal, self.ended = self.refusal or problem.text, threading.Event()
        sent = [
            request for connection in self.connections.values() for request in connection.requests.values()
        ]
        for connection in self._opened:
            connection.socket.close()
        self._release_files()
        self.ended.set()
        for request in [*sent, *self.held, *self.deferred, *self.undelivered]:
            request.connection = None
            request.disinherit(Outcome(Failed(0, None, problem, False), self))
        self.held.clear()
        self.deferred.clear()

    def _release_files(self) -> None:
        if self.poller is not None:
            self.poller.close()
        self._wakeup = self.wakeups = self.connection = None  # type: ignore[assignment]
        self.connections, self.inbox, self.outbox = {}, Inbox(), Outbox()

    # Sending

    def submit(self, request: Request, message: Submit, arguments: object) -> Connection | None:
        """Packs the arguments. Returns the connection to send it on, or None if it must be held for one."""
        request.arrived, connection = time.monotonic(), self.connection
        if self.refusal is not None:
            raise Unavailable(self.refusal)
        if connection is None:
            connection = self._connect_or_hold(message.wait)
        largest = self.plan.queue_bytes if self.plan else math.inf
        parcel = message.parcel = self.outbox.pack(arguments, largest, self._label, request)  # type: ignore[arg-type]
        if type(parcel) is Block:  # First, so that whatever Ctrl-C withdraws gives its block back.
            request.files = [self.outbox.file]  # type: ignore[list-item]
        request.message, request.context = message, contextvars.copy_context()
        if (levels := self._levels.lowered(self.plan)) or tracing.MODULE in sys.modules:
            message.extras = _with_surroundings(message.extras, levels)
        return connection

    def send(self, request: Request, connection: Connection | None) -> None:
        if self.deferred and any(each.priority >= request.priority for each in self.deferred.copy()):
            self.send_deferred()
        if self._enter(request, connection):
            self.post(connection, request.message, request.files)  # type: ignore[arg-type]

    def defer(self, request: Request) -> None:
        """Call ``send_deferred`` soon."""
        request.is_deferred, self.deferred[request] = True, threading.get_ident()
        if len(self.deferred) >= _MOST_DEFERRED or size_of(request.message.parcel) > _LARGEST_DEFERRED:
            self.send_deferred()

    def send_deferred(self) -> None:
        """The main thread sends only its own, since Ctrl-C there must not cost another thread anything."""
        me = threading.get_ident()
        sends_all = me != threading.main_thread().ident
        own = [request for request, thread in self.deferred.copy().items() if sends_all or thread == me]
        try:
            taken = [request for request in own if self.deferred.pop(request, None)]
            self._post_together([request for request in taken if not request.is_withdrawn])
            for request in taken:
                request.is_deferred = False
                if request.is_withdrawn:
                    self.withdraw(request)
        except BaseException:  # It is not known which have left.
            problem = Problem("Unavailable", f"The request to {self.name} was interrupted as it was sent.")
            for request in own:
                self.deferred.pop(request, None)
                is_awaited, request.is_deferred = not request.is_withdrawn, False
                self.withdraw(request)
                if is_awaited and request.outcome is None:
                    request.finish(Outcome(Failed(0, None, problem, False), self))
            raise

    def _post_together(self, requests: list[Request]) -> None:
        connection, size = self.connection, 0
        packets: list[list[Request]] = [[]]
        for request in requests:
            if self._enter(request, connection):
                if (size := size + (own := _size_of(request.message))) > LARGEST_PACKET:
                    packets.append([])
                    size = own
                packets[-1].append(request)
        for packet in filter(None, packets):
            files = next(filter(None, (request.files for request in packet)), ())
            self.post(connection, Submits([request.message for request in packet]), files)  # type: ignore[arg-type]

    def _enter(self, request: Request, connection: Connection | None) -> bool:
        """Returns whether it is now for the caller to post."""
        if connection is None:
            self.hold(request)
            return False
        id = request.message.id = next(self._ids)
        request.connection = connection
        connection.requests[id] = request
        # The reader sets these and then looks at the requests, so one of the two threads sees to it.
        if (refusal := connection.refusal) is None and not connection.is_lost:
            return True
        if connection.requests.pop(id, None):
            request.connection = None
            if refusal is None:
                self.hold(request)
            else:
                self.fail(request, Problem("Unavailable", refusal))
        return False

    def send_or_refuse(self, request: Request, connection: Connection | None) -> None:
        """Raises now if the service will not take it."""
        if (
            connection is None
            or not self._may_refuse(connection, request)
            or threading.get_ident() == self.reader
        ):
            self.send(request, connection)
            return
        receipt = request.receipt = threading.Lock()
        receipt.acquire()
        request.message.wants_receipt = True
        self.give_up_reading()
        self.send(request, connection)
        receipt.acquire(timeout=greeting.PATIENCE)
        outcome = request.outcome
        if outcome is not None and type(outcome.message) is Failed and request.receipt is receipt:
            Outcome(outcome.message, self).read()

    def hold(self, request: Request) -> None:
        self.start_reader()
        self.held.append(request)
        self.wake()
        if self.ended.is_set():
            self.fail_held()

    def fail_held(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self.fail(self.held.popleft(), Problem("Unavailable", str(self.refusal)))

    def withdraw(self, request: Request, *, kills: bool = False) -> None:
        """Drops it if it has not started. Otherwise it finishes unheard, or its worker is killed."""
        request.kills, request.is_withdrawn = request.kills or kills, True
        self.streams.pop(request, None)  # type: ignore[call-overload]
        if request.is_deferred:  # Its sender withdraws it, so that the cancel cannot come first.
            return
        connection = request.connection
        if connection is not None and (not request.was_held or threading.get_ident() == self.reader):
            self.post(connection, Cancel(request.message.id, request.kills))
        elif request.outcome is None and hasattr(request, "message"):
            self.hold(request)  # The reader frees its arguments, wherever it had got to.

    def _connect_or_hold(self, wait: float | None) -> Connection | None:
        if isinstance(self.origin, Owner) or (self.held and self.patience(wait)):
            return None  # The reader is seeing to it.
        try:
            return self.connect()
        except greeting.NotYet as error:
            if self.patience(wait):
                return None
            raise Unavailable(str(error)) from None

    def patience(self, wait: float | None) -> float:
        """For how long a request with that ``wait`` may be held for a server to come."""
        wait = self.plan.rules.wait if wait is None and self.plan else wait
        return 0 if wait is None or wait == math.inf else wait

    def _may_refuse(self, connection: Connection, request: Request) -> bool:
        if (page := connection.page) is None:  # A new fork, which has yet to be welcomed.
            return True
        plan, cells, own = connection.plan, page.cells, len(connection.requests)
        most_bytes = (
            cells[status.QUEUED_BYTES]
            + self.outbox.lent_bytes
            + own * INLINE
            + size_of(request.message.parcel)
        )
        is_full = cells[status.QUEUED] + own >= plan.queue or most_bytes > plan.queue_bytes
        return is_full or page.summary().state == "failed"

    # Ending

    def finish(self, request: Request, outcome: Outcome) -> None:
        if listeners and not request.is_withdrawn and type(request.message) is Submit:
            message, batch = outcome.message, getattr(outcome.message, "batch", 0)
            self.record(request.message.method, request.arrived, message.device, _word_for(message), batch)
        self.settle(request)
        if not request.is_withdrawn:
            request.finish(outcome)

    def settle(self, request: Request) -> None:
        """Nothing will read its arguments again."""
        files, request.files, request.connection = request.files, (), None
        if files and type(parcel := getattr(request.message, "parcel", None)) is Block:
            self.outbox.release(parcel)
        if self.streams:
            self.streams.pop(request, None)  # type: ignore[call-overload]

    def fail(self, request: Request, problem: Problem) -> None:
        extras = getattr(request.message, "extras", None)
        self.finish(
            request, Outcome(Failed(0, problem.device, problem, False, extras and extras.request_id), self)
        )
        with contextlib.suppress(AttributeError, RuntimeError):  # It has none, or it has been released.
            request.receipt.release()  # type: ignore[union-attr]

    def record(self, method: str, arrived: float, device: str | None, outcome: str, batch: int = 0) -> None:
        end_request(
            ".".join(filter(None, [self.plan.name if self.plan else self.name, method])),
            arrived,
            device,
            outcome,
            batch,
        )

    def deliver(self, request: Request, job: Callable[[], None]) -> None:
        def run() -> None:
            try:
                job()
            finally:
                self.undelivered.pop(request, None)

        self.undelivered[request] = None
        if threading.get_ident() == self.reader:
            self.deliveries.add(run)
        else:
            run()

    # Waiting

    def call(self, message: Submit, arguments: object) -> Any:
        request = BlockingRequest()
        if request.thread == self.reader or request.thread in self.deliveries.running:
            self.refuse_to_block()
        try:
            connection = self.submit(request, message, arguments)
            if connection is None or connection.requests or self.direct is not None:
                self.send(request, connection)
            else:
                self._send_and_read(request, connection)
            if request.outcome is None:
                self.wait(request, request.is_over)
        except BaseException:
            self._stop_reading(request)
            self.withdraw(request, kills=True)
            raise
        return request.outcome.read()  # type: ignore[union-attr]

    def wait(self, request: Request, is_over: Callable[[float | None], object]) -> None:
        """``is_over(seconds)`` waits for at most so long."""
        if is_over(0):
            return
        self.refuse_to_block()
        self.give_up_reading()
        while not is_over(PAUSE_SECONDS if self.streams else None):
            self._report_blocked(request, None)

    async def wait_async(
        self, request: Request, call_when_over: Callable[[Callable[[], None]], None]
    ) -> None:
        import asyncio

        loop, over, task = asyncio.get_running_loop(), asyncio.Event(), asyncio.current_task()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(over.set)

        call_when_over(wake)
        while any(stream.reader is task and stream is not request for stream in list(self.streams)):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(PAUSE_SECONDS):
                    await over.wait()
                    return
            self._report_blocked(request, task)
        await over.wait()

    def may_block(self) -> bool:
        me = threading.get_ident()
        return me != self.reader and me not in self.deliveries.running

    def refuse_to_block(self) -> None:
        if not self.may_block():
            raise RuntimeError(
                f"A callback cannot wait for {self.name}, because it runs in a thread that passes on the "
                "answers. Use .submit(...), or hand the work to another thread."
            )

    def give_up_reading(self) -> None:
        """For a signal handler that waits while the call which it has interrupted is reading the socket."""
        if (direct := self.direct) is not None and direct.thread == threading.get_ident():
            self._stop_reading(direct)

    def _report_blocked(self, request: Request, task: object) -> None:
        if (connection := request.connection) is not None:
            own = [
                each for each in list(self.streams) if each is not request and each.connection is connection
            ]
            if stuck := [each.message.id for each in own if each.is_paused and each.is_only_read_by(task)]:
                self.post(connection, Blocked(request.message.id, stuck))

    def _send_and_read(self, request: BlockingRequest, connection: Connection) -> None:
        """It takes only its own answer off the socket, once that is safe, so Ctrl-C loses nothing."""
        stream, poller = connection.socket, self.poller
        assert poller is not None
        if self.direct is None:
            self.direct = request
        # The reader sets its flag and then looks at `direct`, so the two never both go on.
        if self.direct is not request or self.is_reading:
            self._stop_reading(request)
            self.send(request, connection)
            return
        try:  # noqa: SIM105
            poller.modify(stream, 0)
        except (OSError, ValueError):  # The connection has just ended, as `send` will find.
            pass
        self.send(request, connection)
        answers = select.poll()  # Its own, since a signal handler may call while this one waits.
        answers.register(stream, select.POLLIN)
        while self.direct is request and not connection.is_lost and request.outcome is None:
            if answers.poll(_LOOK_MS):
                try:
                    data = stream.recv(LARGEST_PACKET + 1, _PEEK)
                except OSError:
                    break
                message = connection.decode(data) if data > b"\x7f" else None
                if (
                    type(message) is Answer
                    and message.id == request.message.id
                    and type(message.parcel) is bytes
                ):
                    self.finish(request, Outcome(message, self))
                    connection.requests.pop(message.id, None)
                    if self.direct is request:
                        stream.recv(1)
                break
        self._stop_reading(request)
        if self.refusal is not None:
            self.wake()

    def _stop_reading(self, request: Request) -> None:
        if self.direct is request:
            self.resume_reader()

    def resume_reader(self) -> None:
        for connection in list(self.connections.values()):
            try:  # noqa: SIM105 - contextlib.suppress takes half a microsecond.
                self.poller.modify(connection.socket, select.EPOLLIN)  # type: ignore[union-attr]
            except (OSError, ValueError):  # It has just ended.
                pass
        self.direct = None


def _size_of(message: Submit) -> int:
    inline = len(message.parcel) if type(message.parcel) is bytes else 0
    return inline + _ENVELOPE + (len(encode(message.extras)) if message.extras else 0)


def _with_surroundings(extras: Extras | None, levels: dict[str, int] | None) -> Extras | None:
    trace = (extras and extras.trace) or tracing.read()
    return replace(extras or Extras(), levels=levels, trace=trace) if levels or trace else extras


def _word_for(message: Any) -> str:
    if type(message) is Raised:
        return message.error.kind
    return message.problem.kind if type(message) is Failed else "ok"
