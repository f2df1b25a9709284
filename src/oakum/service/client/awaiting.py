"""``acall``. A burst of answers wakes an event loop once, and the requests that follow leave together."""

import asyncio
import contextlib
import weakref
from collections import deque
from typing import Any

from oakum.service import errors
from oakum.service.client.request import Outcome, Request
from oakum.service.client.session import Session
from oakum.service.protocol import Answer, Submit
from oakum.service.transport.pickling import load_quickly

# With more requests than this under way, the next can wait for the end of its loop's round.
_BUSY = 16


async def call(session: Session, message: Submit, arguments: object) -> Any:
    request = _AwaitedRequest(session)
    try:
        connection = session.submit(request, message, arguments)
        if connection is not None and (request.inbox.is_in_a_burst or len(connection.requests) > _BUSY):
            request.inbox.send_soon(session)
            session.defer(request)
        else:
            session.send(request, connection)
        if session.streams:
            await session.wait_async(request, lambda wake: request.done.add_done_callback(lambda _: wake()))
        await request.done
    except BaseException:
        if request.outcome is None:
            session.withdraw(request)
        raise
    if request.result.pop():
        raise request.result.pop()  # Taken out, since its traceback holds this frame.
    return request.result.pop()


class _LoopInbox:
    """It must not refer to its loop."""

    def __init__(self) -> None:
        self.is_in_a_burst = False
        self._sessions: set[Session] = set()
        """Those with requests to send."""
        self._done: deque[asyncio.Future[None]] = deque()
        self._is_due = False

    def add(self, done: asyncio.Future[None]) -> None:
        """From any thread."""
        self._done.append(done)
        if not self._is_due:
            self._is_due = True
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                done.get_loop().call_soon_threadsafe(self._wake_tasks)
                return
            self._done.clear()
            self._is_due = False

    def send_soon(self, session: Session) -> None:
        if not (self._sessions or self.is_in_a_burst):
            asyncio.get_running_loop().call_soon(self._end_burst)
        self._sessions.add(session)

    def _wake_tasks(self) -> None:
        self._is_due = False
        count = len(self._done)
        for _ in range(count):
            if not (done := self._done.popleft()).done():
                done.set_result(None)
        if count > 1:
            self.is_in_a_burst = True
            asyncio.get_running_loop().call_soon(self._end_burst)  # After each of those tasks has run.

    def _end_burst(self) -> None:
        self.is_in_a_burst = False
        while self._sessions:
            self._sessions.pop().send_deferred()


_inboxes: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _LoopInbox] = weakref.WeakKeyDictionary()


class _AwaitedRequest(Request):
    def __init__(self, session: Session) -> None:
        loop = asyncio.get_running_loop()
        self.inbox = _inboxes.get(loop) or _inboxes.setdefault(loop, _LoopInbox())
        self.done: asyncio.Future[None] = loop.create_future()
        self.result: list[Any] = []
        """The value or the error, and whether it failed. A future would replace some errors with its own."""
        self._session = session

    def finish(self, outcome: Outcome) -> None:
        self.outcome, message = outcome, outcome.message
        if type(message) is Answer and type(message.parcel) is bytes:
            try:
                self.result += load_quickly(message.parcel), False
            except Exception:  # A thread that may take its time tries again.
                pass
            else:
                self.inbox.add(self.done)
                return
        self._session.deliver(self, self._read)

    def _read(self) -> None:
        assert self.outcome is not None
        try:
            self.result += self.outcome.read(), False
        except errors.containable() as error:
            # Less this frame, which holds the request that is to hold the error.
            self.result += error.with_traceback(error.__traceback__ and error.__traceback__.tb_next), True
        self.inbox.add(self.done)
