"""A request that yields, and the iterators over it."""

import contextlib
import inspect
import queue
import sys
import threading
import time
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, Generic, Self

from oakum.devices.device import Device
from oakum.service.client.annotations import T
from oakum.service.client.request import Carrier, Outcome, Request
from oakum.service.protocol import STREAM_WINDOW, Answer, Block, Credit, Item

#: A stream that is paused for so long, while its reader waits for something else, will stay so.
PAUSE_SECONDS = 0.1

_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR
_END = object()


class StreamRequest(Request):
    def __init__(self) -> None:
        self.outcomes: queue.SimpleQueue[Outcome] = queue.SimpleQueue()
        self.device: Device | None = None
        self.on_change: Callable[[], None] | None = None
        self.received = self.credited = 0
        self.read_at = time.monotonic()
        self.threads = {threading.get_ident()}
        """The one that opened it, and those that have read it."""
        self.reader: object = None
        """What read it last: a task, or the id and code of a frame."""
        self.iterator: object = None
        """Until its end, a weak reference that withdraws it. Ctrl-C in a ``__del__`` would be lost."""

    @property
    def is_paused(self) -> bool:
        return self.outcome is None and self.received >= STREAM_WINDOW + self.credited

    def is_only_read_by(self, task: object) -> bool:
        """Whether nobody will read it while this thread, or that task of its event loop, is waiting.

        A pool's thread may have read it last, and another will read it next. So the frame that read it must
        still be running, unless this is the main thread.
        """
        if self.threads != {threading.get_ident()} or time.monotonic() < self.read_at + PAUSE_SECONDS:
            return False
        if task is not None:
            return self.reader is task
        if not isinstance(self.reader, tuple) or threading.current_thread() is threading.main_thread():
            return self.reader is not None or threading.current_thread() is threading.main_thread()
        frame: FrameType | None = sys._getframe()
        while frame is not None and (id(frame), frame.f_code) != self.reader:
            frame = frame.f_back
        return frame is not None

    def add(self, outcome: Outcome) -> None:
        self.device = outcome.device or self.device
        self.received += 1
        self.outcomes.put(outcome)
        if on_change := self.on_change:
            on_change()

    def finish(self, outcome: Outcome) -> None:
        if self.outcome is None:
            self.outcome, self.iterator = outcome, None
            self.add(outcome)

    def disinherit(self, outcome: Outcome) -> None:
        self.outcomes, self.on_change, self.outcome = queue.SimpleQueue(), None, None
        self.finish(outcome)


class _Reader:
    """The worker runs at most ``STREAM_WINDOW`` items ahead."""

    def __init__(self, carrier: Carrier, request: StreamRequest, keep_alive: object) -> None:
        self._carrier, self._request, self._keep_alive = carrier, request, keep_alive
        self._taken = 0
        request.iterator = weakref.ref(self, lambda _: carrier.withdraw(request))

    @property
    def device(self) -> Device | None:
        """Where it runs, once the first item has come."""
        return self._request.device

    def close(self) -> None:
        """Stops the generator after the item that it is working on, which frees the worker."""
        self._stop(kills=False)

    def _stop(self, *, kills: bool) -> None:
        request = self._request
        if request.outcome is None:
            self._carrier.withdraw(request, kills=kills)
        with contextlib.suppress(queue.Empty):
            while True:
                request.outcomes.get_nowait()
        request.outcome, request.iterator = Outcome(Answer(0, None, None), self._carrier), None
        request.add(request.outcome)

    def _take(self, seconds: float | None) -> Outcome | None:
        request = self._request
        try:
            outcome = request.outcomes.get(timeout=seconds)
        except queue.Empty:
            return None
        if type(outcome.message) is not Item:  # The end stays, for every later read.
            request.outcomes.put(Outcome(Answer(0, None, None), self._carrier))
            return outcome
        request.read_at = time.monotonic()
        self._taken += 1
        # A slow reader reports each item, so that it is not taken for one that has stopped.
        owed = self._taken - request.credited
        if (connection := request.connection) and (owed >= STREAM_WINDOW // 2 or request.is_paused):
            request.credited += owed
            self._carrier.post(connection, Credit(request.message.id, owed))
        return outcome

    def _read(self, outcome: Outcome) -> Any:
        if type(outcome.message) is Answer:
            return _END
        try:
            return outcome.read()
        except BaseException as error:
            self.close()
            if isinstance(error, StopIteration | StopAsyncIteration):  # It would pass for the stream's end.
                raise RuntimeError(f"The stream raised {type(error).__name__}.") from error
            raise


class Stream(_Reader, Generic[T]):
    """The items, in order. Close it, or use it in a ``with`` block, to stop early."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        request, frame, taken = self._request, sys._getframe().f_back, list[Outcome]()
        while frame is not None and frame.f_code.co_flags & _RESUMABLE and frame.f_back is not None:
            frame = frame.f_back  # A generator that wraps the stream is not running between items.
        request.threads.add(threading.get_ident())
        request.reader, frame = frame and (id(frame), frame.f_code), None

        def is_over(seconds: float | None) -> bool:
            taken.extend(filter(None, [self._take(seconds)]))
            return bool(taken)

        if not is_over(0):
            try:
                self._carrier.wait(request, is_over)
            except BaseException as error:
                if not isinstance(error, RuntimeError):
                    self._stop(kills=True)
                raise
        if (item := self._read(taken.pop())) is _END:
            raise StopIteration
        return item  # type: ignore[no-any-return]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncStream(_Reader, Generic[T]):
    """``Stream`` for ``async for`` and ``async with``. Cancelling the task that waits on it closes it."""

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        import asyncio

        request = self._request
        request.threads.add(threading.get_ident())
        request.reader = asyncio.current_task()
        try:
            while (outcome := self._take(0)) is None:
                await self._carrier.wait_async(request, self._call_on_change)
            # The first may import a framework, and a large one takes a while to copy.
            is_slow = type(outcome.message) is Item and (
                self._taken == 1 or type(outcome.message.parcel) is Block
            )
            item = await asyncio.to_thread(self._read, outcome) if is_slow else self._read(outcome)
        except asyncio.CancelledError:
            self.close()
            raise
        finally:
            request.on_change = None
        if item is _END:
            raise StopAsyncIteration
        return item  # type: ignore[no-any-return]

    async def aclose(self) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()

    def _call_on_change(self, wake: Callable[[], None]) -> None:
        self._request.on_change = wake
        if not self._request.outcomes.empty():
            wake()
