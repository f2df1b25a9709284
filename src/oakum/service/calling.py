"""The ways to call a service."""

import contextlib
import math
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from oakum.core.errors import Unavailable
from oakum.devices.choice import chosen
from oakum.service import frames
from oakum.service.caller.connection import Connection
from oakum.service.caller.request import BlockingRequest, FutureRequest, Request, ServiceFuture
from oakum.service.caller.stream import AsyncStream, Stream, StreamRequest
from oakum.service.settings import seconds

R = TypeVar("R", bound=Request)

_UNCHANGED: Any = object()


class Connector(Protocol):
    """A service's session, or a client's."""

    name: str

    @property
    def connection(self) -> Connection | None: ...
    def connect(self) -> Connection: ...


class View:
    """A service, or one of its methods, with its own ``timeout`` and ``wait``. Safe from any thread."""

    def __init__(
        self, session: Connector, method: str = "", timeout: float | None = None, wait: float | None = None
    ) -> None:
        # None is the service's own setting, and infinity is no limit.
        self._session, self._method, self._timeout, self._wait = session, method, timeout, wait

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Returns one request's result. Ctrl-C drops it, and kills its worker if it has started."""
        connection, request = self._prepare(BlockingRequest)
        return connection.exchange.call(request, (args, kwargs))

    def submit(self, /, *args: Any, **kwargs: Any) -> ServiceFuture:
        """Copies the arguments and returns a future, whose ``device`` will say where the request ran.

        It raises ``Busy`` if the queue is full, ``TypeError`` or ``TooLarge`` for arguments that cannot be
        sent, and ``Unavailable`` if the service has failed or closed.
        """
        return self._submit((args, kwargs))

    async def acall(self, /, *args: Any, **kwargs: Any) -> Any:
        """Awaits one request. Cancelling drops it, or lets it finish unheard if it has started."""
        import asyncio

        loop, done = asyncio.get_running_loop(), asyncio.Event()

        def on_done(_: Future[Any]) -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(done.set)

        # Not wrap_future, which hangs on a StopIteration and swaps some errors for others.
        future = self._submit((args, kwargs))
        try:
            future.add_done_callback(on_done)
            await done.wait()
        finally:
            future.cancel()
        return future.result()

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
        connection, request = self._prepare(StreamRequest)
        connection.exchange.send(request, (args, kwargs))
        return Stream(connection, request, self._session)

    def astream(self, /, *args: Any, **kwargs: Any) -> AsyncStream:
        """``stream``, for ``async for``."""
        connection, request = self._prepare(StreamRequest)
        connection.exchange.send(request, (args, kwargs))
        return AsyncStream(connection, request, self._session)

    def method(self, name: str) -> "View":
        """A view that calls this method of what ``load`` returned."""
        if not (isinstance(name, str) and name.strip().isidentifier()):
            raise ValueError(f"method needs the name of a method, not {name!r:.80}.")
        if len(name.encode()) > frames.LONGEST_METHOD:
            raise ValueError(f"A method's name can have at most {frames.LONGEST_METHOD} bytes.")
        return View(self._session, name.strip(), self._timeout, self._wait)

    def options(self, *, timeout: float | None = _UNCHANGED, wait: float | None = _UNCHANGED) -> "View":
        """A view with another ``timeout`` for running, or ``wait`` for queueing. None is no limit."""
        view = View(self._session, self._method, self._timeout, self._wait)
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
        return f"<view of {'.'.join(filter(None, [self._session.name, self._method]))}>"

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError(
            "A Service cannot be pickled. It works in the process that made it, and in its forks."
        )

    def _prepare(self, kind: type[R]) -> tuple[Connection, R]:
        connection = self._session.connection or self._session.connect()
        timeout = self._timeout or connection.timeout
        request = kind(self._method, 0 if timeout == math.inf else math.ceil(timeout * 1e9))
        if timeout < connection.shortest_timeout:
            connection.expect_timeout(timeout)
        if self._wait is not None:
            request.own_wait = self._wait
        if (device := chosen()) is not None:
            request.pinned = str(device)
        return connection, request

    def _submit(self, arguments: object, *, patient: bool = False) -> ServiceFuture:
        connection, request = self._prepare(FutureRequest)
        request.future._withdraw = connection.withdraw
        connection.exchange.send(request, arguments, patient=patient)
        return request.future

    def _map(self, items: Iterator[Any], return_exceptions: bool) -> Iterator[Any]:
        exchange = (self._session.connection or self._session.connect()).exchange
        exchange.refuse_to_block()
        pending: deque[Future[Any]] = deque()

        def first() -> Any:
            error = pending[0].exception()
            future = pending.popleft()
            if error is not None and return_exceptions and not isinstance(error, Unavailable):
                return error
            return future.result()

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
                pending.append(self._submit_item(item))
                del item
                while pending and len(pending) >= exchange.dispatcher.router.window(self._method, self._wait):
                    yield first()
            while pending:
                yield first()
        finally:
            for future in reversed(pending):
                future.cancel()

    def _submit_item(self, item: tuple[Any, ...]) -> Future[Any]:
        try:
            return self._submit((item, {}), patient=True)
        except Exception as error:
            refused: Future[Any] = Future()
            refused.set_exception(error)
            return refused
