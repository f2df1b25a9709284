"""A request, and the two ways in which one result reaches whoever asked."""

import contextlib
import logging
import math
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from typing import TYPE_CHECKING, Any

from oakum.core.locks import Condition
from oakum.devices.device import Device
from oakum.service.errors import containable
from oakum.service.messages import Rules

if TYPE_CHECKING:
    from oakum.service.caller.link import Link


class Request:
    """The dispatcher's lock guards all of it. Each request gets one ``succeed`` or ``fail``, at most."""

    # Defaults are on the class, so that an ordinary request does not spend time setting them.
    is_stream = False
    is_direct = False
    """Its own thread is reading the reply from the line."""
    patience: float | None = None
    """How many seconds that thread listens before it checks that the worker has read the request."""
    is_unheard = False
    thread: int | None = None
    """The thread that is blocked until it ends."""
    link: "Link | None" = None
    pinned: str | None = None
    """The device of the caller's ``with`` block, or the CPU once the GPU has run out of memory."""
    own_wait: float | None = None
    has_overflowed = False
    diversion: tuple[str, str] | None = None
    """Which GPU it has left and why, if it runs on the CPU."""
    places: frozenset[str] = frozenset()
    expires = math.inf
    arrived = 0.0

    rules: Rules
    ticket: int
    parcel: bytes
    size: int

    def __init__(self, method: str, timeout: int) -> None:
        self.method, self.timeout = method, timeout

    def succeed(self, value: Any, device: Device) -> None:
        raise NotImplementedError

    def fail(self, error: BaseException, device: Device | None) -> None:
        raise NotImplementedError

    def disinherit(self, error: BaseException) -> None:
        """Fails it in a forked child, where any lock may be held and the callbacks are the parent's."""


class BlockingRequest(Request):
    _error: BaseException | None = None

    def __init__(self, method: str, timeout: int) -> None:
        self.method, self.timeout, self.thread = method, timeout, threading.get_ident()
        self._done = threading.Lock()
        self._done.acquire()

    def succeed(self, value: Any, device: Device) -> None:
        self._value = value
        self._done.release()

    def fail(self, error: BaseException, device: Device | None) -> None:
        self._error = error
        self._done.release()

    def wait(self) -> None:
        self._done.acquire()

    def outcome(self) -> Any:
        if self._error is None:
            return self._value
        try:
            raise self._error
        finally:
            self._error = None  # Its traceback leads back to this request.


class ServiceFuture(Future[Any]):
    """``device`` says where the request ran, once it is done. ``cancel`` works on a running one too."""

    device: Device | None = None
    _request: Request | None = None
    _withdraw: Callable[[Request], None]
    _done_callbacks: list[Callable[[Future[Any]], object]]

    def __init__(self) -> None:
        super().__init__()
        self._condition = Condition()  # Left held, it would stop the thread that reads every answer.

    def cancel(self) -> bool:
        if not super().cancel():
            return False
        with self._condition:
            request, self._request = self._request, None
        if request is not None:
            self._withdraw(request)
            self.set_running_or_notify_cancel()  # For wait() and as_completed().
        return True

    def running(self) -> bool:
        request = self._request
        link = None if request is None else request.link
        return link is not None and link.head() is request and not self.done()

    def _invoke_callbacks(self) -> None:
        """``Future``'s own lets a ``SystemExit`` end the thread, and this one reads every answer."""
        for callback in self._done_callbacks:
            try:
                callback(self)
            except containable():
                logging.getLogger("oakum").exception("The callback %r of a future failed.", callback)


class FutureRequest(Request):
    def __init__(self, method: str, timeout: int) -> None:
        self.method, self.timeout = method, timeout
        self.future = ServiceFuture()
        self.future._request = self

    def succeed(self, value: Any, device: Device) -> None:
        self._finish(self.future.set_result, value, device)

    def fail(self, error: BaseException, device: Device | None) -> None:
        self._finish(self.future.set_exception, error, device)

    def disinherit(self, error: BaseException) -> None:
        future = self.future
        future._condition, future._waiters, future._done_callbacks = Condition(), [], []
        self.fail(error, future.device)

    def _finish(self, setter: Callable[[Any], None], outcome: object, device: Device | None) -> None:
        self.future.device = device
        with contextlib.suppress(InvalidStateError):  # It has just been cancelled.
            setter(outcome)
            self.future._request = None
