"""The ways to call a service."""

import contextlib
import functools
import operator
from collections.abc import AsyncIterable, Iterable, Iterator
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar, overload

from oakum.devices.device import chosen
from oakum.service.client.annotations import P, Q, R, T
from oakum.service.client.handle import Handle
from oakum.service.client.mapping import Map
from oakum.service.client.request import FutureRequest, Request, ServiceFuture
from oakum.service.client.session import Session
from oakum.service.client.stream import AsyncStream, Stream, StreamRequest
from oakum.service.protocol import Extras, Submit

S = TypeVar("S", Stream[Any], AsyncStream[Any])


@functools.cache
def _awaiting() -> ModuleType:
    from oakum.service.client import awaiting  # asyncio is slow to import.

    return awaiting


class Calls(Generic[P, R]):
    # None is the service's own setting, and infinity is no limit.
    _timeout: float | None = None
    _wait: float | None = None
    _method = ""
    _extras: Extras | None = None

    def __init__(self, handle: Handle) -> None:
        self._handle = handle

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Returns one request's result. Ctrl-C drops it, and kills its worker if it has started."""
        return (self._handle.session or self._handle.start()).call(self._message(False), (args, kwargs))  # type: ignore[no-any-return]

    def submit(self, /, *args: P.args, **kwargs: P.kwargs) -> ServiceFuture[R]:
        """Copies the arguments and returns a future, whose ``device`` will say where the request ran.

        It raises ``Busy`` if the queue is full, ``TypeError`` or ``TooLarge`` for arguments that cannot be
        sent, and ``Unavailable`` if the service has failed or closed.
        """
        session = self._handle.session or self._handle.start()
        request = FutureRequest(session)
        self._send(session, request, (args, kwargs))
        return request.future

    async def acall(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Awaits one request. Cancelling drops it, or lets it finish unheard if it has started."""
        session = self._handle.session or self._handle.start()
        return await _awaiting().call(session, self._message(False), (args, kwargs))  # type: ignore[no-any-return]

    @overload
    def map(
        self, items: Iterable[Any], *others: Iterable[Any], return_exceptions: Literal[False] = False
    ) -> Iterator[R]: ...
    @overload
    def map(
        self, items: Iterable[Any], *others: Iterable[Any], return_exceptions: bool
    ) -> Iterator[R | Exception]: ...
    def map(
        self, items: Iterable[Any], *others: Iterable[Any], return_exceptions: bool = False
    ) -> Iterator[Any]:
        """Yields the result for each item, in order. It reads ahead only to keep every worker busy.

        With several iterables, each request takes one argument from each, until the shortest ends.
        With ``return_exceptions`` an item's error is yielded in its place. ``Unavailable`` is always raised.
        """
        return self._map((items, *others), return_exceptions, is_ordered=True)

    @overload
    def map_unordered(
        self, items: Iterable[Any], *others: Iterable[Any], return_exceptions: Literal[False] = False
    ) -> Iterator[tuple[int, R]]: ...
    @overload
    def map_unordered(
        self, items: Iterable[Any], *others: Iterable[Any], return_exceptions: bool
    ) -> Iterator[tuple[int, R | Exception]]: ...
    def map_unordered(
        self, items: Iterable[Any], *others: Iterable[Any], return_exceptions: bool = False
    ) -> Iterator[tuple[int, Any]]:
        """As ``map``, but it yields each item's index and result as soon as that item has ended."""
        return self._map((items, *others), return_exceptions, is_ordered=False)

    def stream(
        self: "Calls[Q, Iterable[T] | AsyncIterable[T]]", /, *args: Q.args, **kwargs: Q.kwargs
    ) -> Stream[T]:
        """Iterates over a callable that yields. ``timeout`` is for each item, and ``close()`` stops it."""
        return self._open(Stream, (args, kwargs))

    def astream(
        self: "Calls[Q, Iterable[T] | AsyncIterable[T]]", /, *args: Q.args, **kwargs: Q.kwargs
    ) -> AsyncStream[T]:
        """``stream``, for ``async for``."""
        return self._open(AsyncStream, (args, kwargs))

    if not TYPE_CHECKING:  # Type checkers would accept any misspelt name.

        def __getattr__(self, name):
            way_out = "" if name.startswith("_") else f" For a method of the model, use .method({name!r})."
            raise AttributeError(f"A service has no attribute {name!r}.{way_out}", name=name, obj=self)

    def _message(self, is_stream: bool) -> Submit:
        device = chosen()
        return Submit(
            0,
            self._method,
            self._timeout,
            self._wait,
            device and str(device),
            is_stream,
            False,
            b"",
            self._extras,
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

    def _map(
        self, iterables: tuple[Iterable[Any], ...], return_exceptions: bool, *, is_ordered: bool
    ) -> Iterator[Any]:
        if any(isinstance(each, bool) for each in iterables):
            raise TypeError("map takes iterables by position. Write return_exceptions=True.")
        items = zip(*iterables, strict=False)

        def results() -> Iterator[Any]:
            session = self._handle.session or self._handle.start()
            pairs = Map(session, partial(self._message, False), return_exceptions).run(
                items, is_ordered=is_ordered
            )
            with contextlib.closing(pairs):  # type: ignore[type-var]
                yield from map(operator.itemgetter(1), pairs) if is_ordered else pairs

        return results()
