"""The ways to call a service."""

import functools
import math
from collections import deque
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeVar

from oakum.core.errors import Unavailable
from oakum.devices.device import chosen
from oakum.service.client.handle import Handle
from oakum.service.client.request import BlockingRequest, FutureRequest, Request, ServiceFuture
from oakum.service.client.session import Session
from oakum.service.client.stream import AsyncStream, Stream, StreamRequest
from oakum.service.protocol import CPU, LONGEST_METHOD, Submit
from oakum.service.status import Summary
from oakum.service.times import seconds

S = TypeVar("S", Stream, AsyncStream)

_UNCHANGED: Any = object()
# A map has so many items in flight for each worker, so that one slow item holds up the others only later.
_MAP_DEPTH = 4


@functools.cache
def _awaiting() -> ModuleType:
    from oakum.service.client import awaiting  # asyncio is slow to import.

    return awaiting


class View:
    """A service, or one of its methods, with its own ``timeout`` and ``wait``. Safe from any thread."""

    def __init__(
        self, handle: Handle, method: str = "", timeout: float | None = None, wait: float | None = None
    ) -> None:
        # None is the service's own setting, and infinity is no limit.
        self._handle, self._method, self._timeout, self._wait = handle, method, timeout, wait

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Returns one request's result. Ctrl-C drops it, and kills its worker if it has started."""
        return (self._handle.session or self._handle.start()).call(self._message(False), (args, kwargs))

    def submit(self, /, *args: Any, **kwargs: Any) -> ServiceFuture:
        """Copies the arguments and returns a future, whose ``device`` will say where the request ran.

        It raises ``Busy`` if the queue is full, ``TypeError`` or ``TooLarge`` for arguments that cannot be
        sent, and ``Unavailable`` if the service has failed or closed.
        """
        session = self._handle.session or self._handle.start()
        request = FutureRequest(session)
        self._send(session, request, (args, kwargs))
        return request.future

    async def acall(self, /, *args: Any, **kwargs: Any) -> Any:
        """Awaits one request. Cancelling drops it, or lets it finish unheard if it has started."""
        session = self._handle.session or self._handle.start()
        return await _awaiting().call(session, self._message(False), (args, kwargs))

    def map(
        self, items: Iterable[Any], *others: Iterable[Any], return_exceptions: bool = False
    ) -> Iterator[Any]:
        """Yields the result for each item, in order, reading only a few items ahead.

        With several iterables, each request takes one argument from each, until the shortest ends.
        With ``return_exceptions`` an item's error is yielded in its place. ``Unavailable`` is always raised.
        """
        if any(isinstance(each, bool) for each in others):
            raise TypeError("map takes iterables by position. Write return_exceptions=True.")
        return self._map(zip(items, *others, strict=False), return_exceptions)

    def stream(self, /, *args: Any, **kwargs: Any) -> Stream:
        """Iterates over a callable that yields. ``timeout`` is for each item, and ``close()`` stops it."""
        return self._open(Stream, (args, kwargs))

    def astream(self, /, *args: Any, **kwargs: Any) -> AsyncStream:
        """``stream``, for ``async for``."""
        return self._open(AsyncStream, (args, kwargs))

    def method(self, name: str) -> "View":
        """A view that calls this method of what ``load`` returned."""
        if not (isinstance(name, str) and name.strip().isidentifier()):
            raise ValueError(f"method needs the name of a method, not {name!r:.80}.")
        if len(name.encode()) > LONGEST_METHOD:
            raise ValueError(f"A method's name can have at most {LONGEST_METHOD} bytes.")
        return View(self._handle, name.strip(), self._timeout, self._wait)

    def options(self, *, timeout: float | None = _UNCHANGED, wait: float | None = _UNCHANGED) -> "View":
        """A view with another ``timeout`` for running, or ``wait`` for queueing. None is no limit."""
        view = View(self._handle, self._method, self._timeout, self._wait)
        if timeout is not _UNCHANGED:
            view._timeout = seconds("timeout", timeout) or math.inf
        if wait is not _UNCHANGED:
            limit = seconds("wait", wait, may_be_zero=True)
            view._wait = math.inf if limit is None else limit
        return view

    if not TYPE_CHECKING:  # Type checkers would accept any misspelt name.

        def __getattr__(self, name):
            way_out = "" if name.startswith("_") else f" For a method of the model, use .method({name!r})."
            raise AttributeError(f"A service has no attribute {name!r}.{way_out}", name=name, obj=self)

    def __repr__(self) -> str:
        return f"<view of {'.'.join(filter(None, [self._handle.name, self._method]))}>"

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError(
            "A Service cannot be pickled. It works in the process that made it, and in its forks."
        )

    def _message(self, is_stream: bool) -> Submit:
        device = chosen()
        return Submit(
            0, self._method, self._timeout, self._wait, device and str(device), is_stream, False, b""
        )

    def _send(self, session: Session, request: Request, arguments: object) -> None:
        try:
            connection = session.submit(request, self._message(isinstance(request, StreamRequest)), arguments)
            session.send_or_refuse(request, connection)
        except BaseException:  # Perhaps Ctrl-C, and then nobody has the future or the stream.
            session.withdraw(request)
            raise

    def _open(self, kind: type[S], arguments: object) -> S:
        session, request = self._handle.session or self._handle.start(), StreamRequest()
        stream = kind(session, request, self._handle)  # First, so that dropping it at any point closes it.
        try:
            session.streams[request] = None
            self._send(session, request, arguments)
            return stream
        except BaseException:
            session.withdraw(request)
            raise

    def _map(self, items: Iterator[tuple[Any, ...]], return_exceptions: bool) -> Iterator[Any]:
        session = self._handle.session or self._handle.start()
        session.refuse_to_block()
        pending: deque[BlockingRequest | Exception] = deque()

        def first() -> Any:
            if isinstance(request := pending[0], BlockingRequest):
                session.wait(request, request.is_over)
            pending.popleft()
            try:
                if isinstance(request, Exception):
                    raise request
                return request.outcome.read()  # type: ignore[union-attr]
            except Exception as error:
                if return_exceptions and not isinstance(error, Unavailable):
                    return error
                raise

        try:
            while True:
                try:
                    item = next(items)
                except StopIteration:
                    break
                except Exception:  # The items before it have run, and their results come first.
                    while pending:
                        yield first()
                    raise
                pending.append(request := BlockingRequest())
                request.is_patient = True
                try:
                    session.send(request, session.submit(request, self._message(False), (item, {})))
                except Exception as error:
                    pending[-1] = error
                del item, request
                while pending and len(pending) >= self._window(session):
                    yield first()
            while pending:
                yield first()
        finally:
            for each in reversed(pending):
                if isinstance(each, BlockingRequest):
                    session.withdraw(each)

    def _window(self, session: Session) -> int:
        """How many of a ``map``'s items to have in flight. They must not use up each other's ``wait``."""
        connection, plan = session.connection, session.plan
        if plan is None or session.outbox.lent_bytes > plan.queue_bytes:
            return 1
        summary = connection.page.summary() if connection and connection.page else Summary()
        rules = summary.methods.get(self._method, plan.rules)
        wait = rules.wait if self._wait is None else self._wait
        active = [device for _, device, role in summary.workers if role == "active"]
        lanes, batch = len(active) * plan.concurrency, rules.batch or 1
        if wait is None or wait == math.inf or "busy" in rules.fallback:
            return min(_MAP_DEPTH * (lanes + 1), lanes + plan.queue) + min(
                2 * lanes * (batch - 1), plan.queue
            )
        cap = rules.cpu_slots if summary.devices == (CPU,) else rules.slots
        lanes = plan.concurrency * sum(device in summary.devices for device in active)
        return max(1, min(lanes, cap.count * len(summary.devices) if cap else lanes)) * (batch if wait else 1)
