"""A loaded worker's loop: one request at a time, from any caller."""

import contextlib
import contextvars
import os
import select
import signal
import sys
from collections.abc import Callable, Iterator
from functools import partial
from time import monotonic_ns
from typing import Any, NoReturn

from oakum._native import order_memory
from oakum.core.errors import ContextLost, OutOfMemory
from oakum.service import errors, frames, weights
from oakum.service.board import (
    CALLER,
    DEADLINE,
    DISMISSED,
    FINISHED,
    HAUNTED,
    PONG,
    STREAMING,
    TICKET,
    TIMEOUT,
)
from oakum.service.messages import Attach, Faulted, Leaking, Leave, Ping
from oakum.service.stderr import Phases
from oakum.service.wire import NO_WAIT, Wire
from oakum.service.worker import advice, handlers
from oakum.service.worker.forwarding import Forwarder
from oakum.service.worker.handlers import Handler, Handlers
from oakum.service.worker.link import Link
from oakum.service.worker.tenancy import Tenancy

_TRIM_AFTER_MS = 5000
# The GPU idles during a reading of its memory, so they are rare while requests follow each other closely.
_BACK_TO_BACK_NS = 1_000_000
_BUSY_READINGS_NS = 500_000_000


class Server:
    def __init__(
        self,
        wire: Wire,
        board: memoryview,
        forwarder: Forwarder,
        tenancy: Tenancy,
        table: Handlers,
        largest_result: int,
    ) -> None:
        self._wire, self._board, self._forwarder = wire, board, forwarder
        self._tenancy, self._handlers, self._largest_result = tenancy, table, largest_result
        self._links: dict[int, Link] = {}
        self._poller = select.poll()
        self._poller.register(wire.socket, select.POLLIN)
        self._pid = os.getpid()
        self._read_at = 0
        self._phases = Phases(board)
        self._phases.advance()

    def run(self) -> NoReturn:
        poll, links = self._poller.poll, self._links
        while True:
            for descriptor, _ in poll(_TRIM_AFTER_MS) or [(-1, 0)]:
                if link := links.get(descriptor):
                    self._read(link)
                else:
                    self._listen()
                    self._trim_if_quiet()

    def _trim_if_quiet(self) -> None:
        if monotonic_ns() - self._board[FINISHED] > _TRIM_AFTER_MS * 1_000_000:
            for link in self._links.values():
                link.outbox.trim()

    def _listen(self) -> None:
        for message, descriptors in self._wire.receive():
            if isinstance(message, Attach):
                link = Link(message.caller, descriptors)
                self._links[link.line.fileno()] = link
                self._poller.register(link.line, select.POLLIN)
            elif isinstance(message, Ping):
                self._board[PONG] = message.number
            elif isinstance(message, Leave):
                if message.park:
                    weights.park()
                self._exit()
        if self._wire.ended:
            self._exit()

    def _read(self, link: Link) -> None:
        try:
            frame = link.line.recv(frames.LARGEST, NO_WAIT)
        except BlockingIOError:  # The caller has taken it back.
            return
        except ConnectionError:
            frame = b""
        if len(frame) > frames.REQUEST.size:  # A caller that sends less is dropped, as if it had gone.
            self._serve(link, frame)
        else:
            self._poller.unregister(link.line)
            self._links.pop(link.line.fileno()).close()

    def _serve(self, link: Link, frame: bytes) -> None:
        board, tenancy = self._board, self._tenancy
        ticket, timeout, flags, length = frames.REQUEST.unpack_from(frame)
        now = monotonic_ns()
        self._phases.advance()
        board[CALLER], board[TIMEOUT], board[DEADLINE] = link.caller, timeout, timeout and now + timeout
        board[TICKET] = link.ticket = ticket
        link.reply_socket = link.line if flags & frames.DIRECT else link.back
        self._forwarder.link = link
        order_memory()  # Or the read could overtake the write, and each side miss the other's.
        if board[DISMISSED]:  # The caller still has the request, and will send it elsewhere.
            self._forwarder.link, board[TICKET] = None, 0
            return

        start = frames.REQUEST.size + length
        # What load set holds for every request, and what a request sets holds for that one alone.
        kind, parcel = contextvars.copy_context().run(
            self._answer, link, frame[frames.REQUEST.size : start], flags & frames.STREAM, frame[start:]
        )
        if os.getpid() != self._pid:  # The request forked, and its child has returned too.
            os._exit(0)
        self._forwarder.flush()
        self._forwarder.link, board[DEADLINE] = None, 0
        self._phases.advance()
        link.reply(kind, parcel)
        board[FINISHED], board[STREAMING], board[TICKET] = monotonic_ns(), 0, 0

        if tenancy.ran_out and (kept := tenancy.kept_memory()):
            board[DISMISSED] = 1
            self._forwarder.tell(Leaking(kept))

    def _answer(self, link: Link, method: bytes, is_stream: int, parcel: bytes) -> tuple[int, bytes]:
        handler = None
        try:
            handler = self._handlers.get(method, is_stream)
            result = self._run(handler, partial(link.inbox.borrow, parcel))
            if not is_stream:
                return frames.RESULT, self._pack(link, handler, result)
            self._stream(link, handler, *result)
            return frames.END, b""
        except SystemExit:
            raise
        except BaseException as error:
            self._check_device(error)
            weights.explain(error)
            if self._tenancy.is_gpu:
                advice.explain_request(error)
            kind = frames.ERROR
            if isinstance(error, OutOfMemory) and error.device != "cpu":
                self._tenancy.ran_out = True
                if handler is not None and self._may_divert(handler, has_run=error.__cause__ is not None):
                    kind = frames.DIVERT
            return kind, link.outbox.pack(errors.pack(error), sys.maxsize, "The error")

    def _may_divert(self, handler: Handler, has_run: bool) -> bool:
        if not self._tenancy.is_gpu or self._board[STREAMING]:  # A stream that has begun cannot move.
            return False
        return "out_of_memory" in handler.policy.fallback and (handler.policy.retry or not has_run)

    def _run(self, handler: Handler, read_arguments: Callable[[], Any]) -> Any:
        tenancy = self._tenancy
        if self._board[HAUNTED]:
            # The worker before this one still has its memory, and this request should not fail for that.
            if handler.policy.retry:
                with contextlib.suppress(OutOfMemory):
                    return handler.run._call_afresh(read_arguments)
            self._board[DEADLINE] = 0
            tenancy.wait_for_room()
            self._restart_clock()
        if tenancy.limit is not None:
            tenancy.apply_allowance()
        if tenancy.is_gpu:
            now = monotonic_ns()
            if now - self._board[FINISHED] > _BACK_TO_BACK_NS or now - self._read_at > _BUSY_READINGS_NS:
                self._read_at = now
                tenancy.take_reading(now)
        return handler.run._call_afresh(read_arguments)

    def _pack(self, link: Link, handler: Handler, result: object) -> bytes:
        self._check_device()
        return link.outbox.pack(result, self._largest_result, handler.result_label)

    def _stream(self, link: Link, handler: Handler, items: Iterator[Any], item: object) -> None:
        self._board[STREAMING] = 1
        credit = frames.STREAM_WINDOW
        try:
            while item is not handlers.FINISHED:
                parcel = self._pack(link, handler, item)
                self._board[DEADLINE] = 0  # A slow reader is no fault of the worker's.
                link.reply(frames.ITEM, parcel)
                more = self._await_credit(link, credit - 1)
                self._restart_clock()
                if more is None:
                    break
                credit, item = more, handler.advance(items)
        finally:
            if close := getattr(items, "close", None):
                close()
        self._check_device()

    def _await_credit(self, link: Link, credit: int) -> int | None:
        while (more := link.read_credit()) is not None:
            if credit + more:
                return credit + more
            poller = select.poll()
            poller.register(link.back, select.POLLIN)
            poller.poll()
        return None

    def _restart_clock(self) -> None:
        timeout = self._board[TIMEOUT]
        self._board[DEADLINE] = timeout and monotonic_ns() + timeout

    def _check_device(self, error: BaseException | None = None) -> None:
        """Does not return if the context has died. The supervisor then answers for the request."""
        if verdict := self._tenancy.fault():
            self._board[DEADLINE] = 0
            self._forwarder.flush()
            hint = weights.explain(error or RuntimeError(f"CUDA error: {verdict}"))
            # The guard's own ContextLost would only advise a new process.
            cause = (error.__cause__ or error) if isinstance(error, ContextLost) else error
            self._forwarder.tell(Faulted(verdict, hint, None if cause is None else errors.pack(cause)))
            while True:
                signal.pause()

    def _exit(self) -> NoReturn:
        sys.exit(0)
