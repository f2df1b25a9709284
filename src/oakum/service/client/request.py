"""A request, and the ways in which its one outcome reaches whoever asked."""

import contextlib
import contextvars
import logging
import pickle
import threading
import weakref
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, InvalidStateError
from functools import partial
from typing import Any, Protocol

from oakum.core.notes import add_note
from oakum.devices.device import Device, device
from oakum.service import errors
from oakum.service.client.annotations import T
from oakum.service.client.connection import Connection
from oakum.service.protocol import Block, Failed, Parcel, Raised, Release
from oakum.service.transport.blocks import too_many_files
from oakum.service.transport.channel import File
from oakum.service.transport.inbox import Inbox


class Carrier(Protocol):
    """What requests need of their session."""

    name: str
    inbox: Inbox

    def post(self, connection: Connection, message: Any) -> None: ...
    def withdraw(self, request: "Request", *, kills: bool = False) -> None: ...
    def deliver(self, request: "Request", job: Callable[[], None]) -> None: ...
    def wait(self, request: "Request", is_over: Callable[[float | None], object]) -> None: ...
    def wait_async(
        self, request: "Request", call_when_over: Callable[[Callable[[], None]], None]
    ) -> Awaitable[None]: ...


class Outcome:
    """An answer, an item or an error. It is unpickled by whoever wants it, so a slow one delays no other."""

    __slots__ = ("__weakref__", "_carrier", "_connection", "_files", "may_import", "message")

    def __init__(
        self,
        message: Any,
        carrier: Carrier,
        connection: Connection | None = None,
        files: list[File] | None = None,
    ) -> None:
        self.message, self._carrier, self._connection, self._files = message, carrier, connection, files
        self.may_import = True
        if connection is not None and type(block := getattr(message, "parcel", None)) is Block:
            self._files = files and [connection.share(block.arena, files[0])]
            # Not __del__, which would run for every outcome, and lose any Ctrl-C that landed in it.
            release = partial(_release, carrier, connection, block)
            connection.borrowed[block.arena, block.offset] = weakref.ref(self, release)

    @property
    def device(self) -> Device | None:
        return self.message.device and device(self.message.device)

    def read(self) -> Any:
        """Once."""
        message = self.message
        if type(message) is Raised:
            raise errors.unpack(message.error, message.request_id, may_import=self.may_import)
        if type(message) is Failed:
            raise errors.from_problem(message.problem, message.request_id, may_import=self.may_import)
        parcel: Parcel | None = message.parcel
        try:
            if isinstance(parcel, bytes):
                return pickle.loads(parcel)
            if parcel is None:
                return None
            what = f"The result of {self._carrier.name}"
            if not self._files:
                raise too_many_files(what)
            return self._carrier.inbox.take(parcel, self._files[0], what)
        except errors.containable() as error:
            add_note(error, f"The worker's answer to {self._carrier.name} could not be unpickled here.")
            raise
        finally:
            connection, self._connection, self._files = self._connection, None, None
            if connection is not None and type(parcel) is Block:
                _release(self._carrier, connection, parcel)


def _release(carrier: Carrier, connection: Connection, block: Block, _: object = None) -> None:
    if connection.borrowed.pop((block.arena, block.offset), None):
        carrier.post(connection, Release(block))
        if connection.is_lost:
            connection.hang_up()


class Request:
    """``message`` is a ``Submit``, or a wait for readiness or a reload. It gets one ``finish``."""

    # Defaults are on the class, so that an ordinary request does not spend time setting them.
    connection: Connection | None = None
    files: list[File] | tuple[()] = ()
    arrived = 0.0
    wait: float | None = None
    """The time for which it may be held for another server."""
    server: str | None = None
    """The identity of the service that it was last sent to."""
    is_patient = False
    """It is sent again if the queue was full."""
    is_withdrawn = is_deferred = kills = False
    was_held = False
    """The reader has sent it, so only the reader can cancel it without overtaking it."""
    receipt: "threading.Lock | None" = None
    """Released once the supervisor has taken or refused it."""
    outcome: Outcome | None = None

    message: Any
    context: contextvars.Context | None = None
    """Its caller's, in which its output, log records and events are handled."""

    @property
    def priority(self) -> int:
        return extras.priority if (extras := getattr(self.message, "extras", None)) else 0

    def finish(self, outcome: Outcome) -> None:
        raise NotImplementedError

    def disinherit(self, outcome: Outcome) -> None:
        """Ends it in a forked child, where any lock may be held and the callbacks are the parent's."""


class BlockingRequest(Request):
    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self._done = threading.Lock()
        self._done.acquire()

    def finish(self, outcome: Outcome) -> None:
        if self.outcome is None:
            self.outcome = outcome
            self._done.release()

    def is_over(self, seconds: float | None) -> bool:
        return self.outcome is not None or self._done.acquire(timeout=-1 if seconds is None else seconds)

    def disinherit(self, outcome: Outcome) -> None:
        self.finish(outcome)


class ServiceFuture(Future[T]):
    """``device`` says where the request ran, once it is done. ``cancel`` works on a running one too."""

    device: Device | None = None

    def __init__(self, carrier: Carrier, request: Request) -> None:
        super().__init__()
        self._unfinished: list[tuple[Carrier, Request]] = [(carrier, request)]

    def cancel(self) -> bool:
        if not super().cancel():
            return False
        with contextlib.suppress(IndexError):
            carrier, request = self._unfinished.pop()
            carrier.withdraw(request)
            self.set_running_or_notify_cancel()  # For wait() and as_completed().
        return True

    def running(self) -> bool:
        requests = [request for _, request in self._unfinished]
        return any(each.connection and each.message.id in each.connection.running() for each in requests)

    def result(self, timeout: float | None = None) -> T:
        try:
            self.exception(timeout)
            return super().result(0)
        finally:
            del self  # The error's traceback holds this frame.

    def exception(self, timeout: float | None = None) -> BaseException | None:
        for carrier, request in list(self._unfinished) if timeout is None else ():
            carrier.wait(request, self._is_over)
        return super().exception(timeout)

    def add_done_callback(self, fn: Callable[[Any], object]) -> None:
        super().add_done_callback(partial(_call_back, fn))

    def _is_over(self, seconds: float | None) -> bool:
        with contextlib.suppress(TimeoutError):
            super().exception(seconds)
        return self.done()


def _call_back(callback: Callable[[Future[Any]], object], future: Future[Any]) -> None:
    """A future would let a ``SystemExit`` through, and leave out the callbacks after it."""
    try:
        callback(future)
    except errors.containable():
        logging.getLogger("oakum").exception("The callback %r of a future failed.", callback)


class FutureRequest(Request):
    def __init__(self, carrier: Carrier) -> None:
        self._carrier = carrier
        self.future: ServiceFuture[Any] = ServiceFuture(carrier, self)

    def finish(self, outcome: Outcome) -> None:
        self.outcome = outcome
        self._carrier.deliver(self, self._complete)

    def disinherit(self, outcome: Outcome) -> None:
        if self.future._unfinished:
            Future.__init__(self.future)
            self.outcome = outcome
            self._complete()

    def _complete(self) -> None:
        future, outcome = self.future, self.outcome
        assert outcome is not None
        future.device = outcome.device
        with contextlib.suppress(InvalidStateError):  # It has just been cancelled.
            try:
                value = outcome.read()
            except errors.containable() as error:
                # Less this frame, which holds the future that is to hold the error.
                future.set_exception(
                    error.with_traceback(error.__traceback__ and error.__traceback__.tb_next)
                )
            else:
                future.set_result(value)
            future._unfinished.clear()
