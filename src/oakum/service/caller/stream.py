"""A request that yields, and the iterators over it."""

import contextlib
import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

from oakum.core.locks import Condition
from oakum.devices.device import Device
from oakum.service import frames
from oakum.service.caller.request import Request

if TYPE_CHECKING:
    from oakum.service.caller.connection import Connection

_NOTHING = object()
_END = object()


class StreamRequest(Request):
    is_stream = True

    def __init__(self, method: str, timeout: int) -> None:
        self.method, self.timeout = method, timeout
        self.items: deque[Any] = deque()
        self.error: BaseException | None = None
        self.is_over = False
        self.device: Device | None = None
        self.moved_at = time.monotonic()
        self.changed = Condition()
        self.on_change: Callable[[], None] | None = None

    def add(self, item: object, device: Device) -> None:
        self.device, self.moved_at = device, time.monotonic()
        self.items.append(item)
        self._notify()

    def succeed(self, value: Any, device: Device | None) -> None:
        self.device, self.is_over = device or self.device, True
        self._notify()

    def fail(self, error: BaseException, device: Device | None) -> None:
        self.error = error
        self.succeed(None, device)

    def disinherit(self, error: BaseException) -> None:
        self.changed, self.on_change = Condition(), None
        self.items.clear()
        self.fail(error, None)

    def _notify(self) -> None:
        with self.changed:
            self.changed.notify_all()
        if on_change := self.on_change:
            on_change()


class _Reader:
    """The worker runs at most ``STREAM_WINDOW`` items ahead."""

    def __init__(self, connection: "Connection", request: StreamRequest, keep_alive: object) -> None:
        self._connection, self._request, self._keep_alive = connection, request, keep_alive
        self._taken = 0

    @property
    def device(self) -> Device | None:
        """Where it runs, once the first item has come."""
        return self._request.device

    def close(self) -> None:
        """Stops the generator after the item that it is working on, which frees the worker."""
        self._stop(interrupt=False)

    def _stop(self, *, interrupt: bool) -> None:
        request = self._request
        if interrupt:
            self._connection.exchange.withdraw(request, interrupt=True)
        elif not request.is_over:
            self._connection.withdraw(request)
        request.items.clear()
        request.error = None
        request.succeed(None, None)

    def _poll(self) -> Any:
        request = self._request
        is_over = request.is_over  # First, so that no item that came before the end is missed.
        if request.items:
            item = request.items.popleft()
            request.moved_at = time.monotonic()
            self._taken += 1
            if self._taken == frames.STREAM_WINDOW // 2:
                with self._connection.exchange.dispatcher.lock:
                    if request.link is not None:
                        request.link.give_credit(request.ticket, self._taken)
                self._taken = 0
            return item
        if request.error is not None:
            try:
                raise request.error
            finally:
                request.error = None
        return _END if is_over else _NOTHING

    def __del__(self) -> None:
        if not self._request.is_over:
            self._connection.withdraw_soon(self._request)


class Stream(_Reader):
    """The items, in order. Close it, or use it in a ``with`` block, to stop early."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        request = self._request
        while (item := self._poll()) is _NOTHING:
            self._connection.exchange.refuse_to_block()
            try:
                with request.changed:
                    request.changed.wait_for(lambda: request.items or request.is_over)
            except BaseException:
                self._stop(interrupt=True)
                raise
        if item is _END:
            raise StopIteration
        return item

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncStream(_Reader):
    """``Stream`` for ``async for`` and ``async with``. Cancelling the task that waits on it closes it."""

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        if (item := self._poll()) is _NOTHING:
            item = await self._await_item()
        if item is _END:
            raise StopAsyncIteration
        return item

    async def aclose(self) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()

    async def _await_item(self) -> Any:
        import asyncio

        loop, changed = asyncio.get_running_loop(), asyncio.Event()

        def on_change() -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(changed.set)

        self._request.on_change = on_change
        try:
            while (item := self._poll()) is _NOTHING:
                await changed.wait()
                changed.clear()
            return item
        except asyncio.CancelledError:
            self.close()
            raise
        finally:
            self._request.on_change = None
