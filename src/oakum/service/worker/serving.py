"""A loaded worker's loop: one request at a time."""

import contextlib
import contextvars
import math
import os
import pickle
import select
import sys
from collections.abc import Callable, Iterator
from functools import partial
from time import monotonic_ns
from typing import Any, NoReturn

from oakum.core.errors import OutOfMemory
from oakum.service import errors, weights
from oakum.service.board import DEADLINE, MUST_WAIT, PAUSED, STARTED
from oakum.service.protocol import STREAM_WINDOW, Block, Credit, Exit, Parcel, Release, Reply, Run, Yielded
from oakum.service.stderr import Phases
from oakum.service.transport.blocks import too_many_files
from oakum.service.transport.channel import Channel, File
from oakum.service.transport.inbox import Inbox
from oakum.service.transport.outbox import Outbox
from oakum.service.worker import advice, handlers
from oakum.service.worker.context import ContextWatch
from oakum.service.worker.forwarding import Forwarder
from oakum.service.worker.handlers import Handler, Handlers
from oakum.service.worker.memory import DeviceMemory

_TRIM_MS = 1000
# The GPU idles during a reading of its memory, so they are rare while requests follow each other closely.
_BACK_TO_BACK_NS = 1_000_000
_BUSY_READINGS_NS = 500_000_000
_ARGUMENTS = "The request's arguments"


class Server:
    def __init__(
        self,
        channel: Channel,
        board: memoryview,
        forwarder: Forwarder,
        memory: DeviceMemory,
        table: Handlers,
        largest_result: int,
    ) -> None:
        self._channel, self._board, self._forwarder = channel, board, forwarder
        self._memory, self._handlers, self._largest_result = memory, table, largest_result
        self._inbox, self._outbox = Inbox(), Outbox(replies=True)
        self._context = ContextWatch(memory.device, board, forwarder)
        self._poller = select.poll()
        self._poller.register(channel.socket, select.POLLIN)
        self._phases = Phases(board)
        self._phases.advance()
        self._timeout = self._read_at = self._finished_at = self._trim_at = 0
        self._credit: int | None = None
        """How many more items the running stream may send, or None once it has been closed."""
        self._serial = 0
        os.register_at_fork(before=self._inbox.make_loans_private)

    def run(self) -> NoReturn:
        while True:
            self._listen(_TRIM_MS)

    def _listen(self, milliseconds: int) -> bool:
        """Handles one message, if it comes in time."""
        if self._finished_at > self._trim_at or not self._poller.poll(milliseconds):
            self._trim_at = monotonic_ns() + _TRIM_MS * 1_000_000
            self._inbox.trim()
            self._outbox.trim()
            return False
        try:
            message, files = self._channel.receive() or (None, None)
        except EOFError:
            sys.exit()
        if type(message) is Run:
            self._serve(message, files)
        elif type(message) is Release:
            self._outbox.release(message.block)
        elif type(message) is Credit and message.id == self._serial and self._credit is not None:
            self._credit = self._credit + message.count if message.count else None
        elif type(message) is Exit:
            if message.parks:
                weights.park()
            sys.exit()
        return True

    def _serve(self, order: Run, files: list[File] | None) -> None:
        board, forwarder, timeout = self._board, self._forwarder, order.timeout
        self._phases.advance()
        self._timeout = 0 if timeout is None or timeout == math.inf else math.ceil(timeout * 1e9)
        board[DEADLINE] = self._timeout and monotonic_ns() + self._timeout
        board[STARTED] = self._serial = order.serial
        if self._context.is_reporting():  # The supervisor may have read the board already, and sent it on.
            self._context.check()
        forwarder.is_in_request = True
        # What load set holds for every request, and what a request sets holds for that one alone.
        reply = contextvars.copy_context().run(self._answer, order, files)
        if forwarder.is_forked:  # The request forked, and its child has returned too.
            os._exit(0)
        forwarder.flush()
        forwarder.is_in_request, board[DEADLINE] = False, 0
        if files:
            self._inbox.end_loans()
        if self._memory.ran_out:
            reply.kept = self._memory.kept_memory()
        self._phases.advance()
        forwarder.tell(reply, self._files_of(reply.parcel))
        if files:
            self._inbox.recycle()
        self._finished_at = monotonic_ns()

    def _files_of(self, parcel: Parcel | None) -> list[File]:
        return [self._outbox.file] if type(parcel) is Block and self._outbox.file else []

    def _answer(self, order: Run, files: list[File] | None) -> Reply:
        handler, has_yielded, parcel = None, False, order.parcel
        try:
            handler = self._handlers.get(order.method, order.is_stream)
            if isinstance(parcel, bytes):
                result = self._run(handler, partial(pickle.loads, parcel))
            elif files:
                result = self._run(handler, partial(self._inbox.borrow, parcel, files[0], _ARGUMENTS))
            else:
                raise too_many_files("The worker, for large arguments,")
            if not order.is_stream:
                return Reply(self._pack(handler, result))
            has_yielded = True
            self._stream(handler, *result)
            return Reply()
        except SystemExit:
            raise
        except BaseException as error:
            self._context.check(error)
            weights.explain(error)
            if self._memory.is_gpu:
                advice.explain_request(error)
            may_divert = False
            if isinstance(error, OutOfMemory) and error.device != "cpu":
                self._memory.ran_out = True
                if handler is not None and self._memory.is_gpu and not has_yielded:
                    policy, has_run = handler.policy, error.__cause__ is not None
                    may_divert = "out_of_memory" in policy.fallback and (policy.retry or not has_run)
            return Reply(error=errors.pack(error), may_divert=may_divert)

    def _run(self, handler: Handler, read_arguments: Callable[[], Any]) -> Any:
        memory = self._memory
        handlers.read_arguments.set(read_arguments)
        args, kwargs = read_arguments()
        if self._board[MUST_WAIT]:
            # A worker that is exiting still has its memory, and this request should not fail for that.
            if handler.policy.retry:
                with contextlib.suppress(OutOfMemory):
                    return handler.run(*args, **kwargs)
                args, kwargs = read_arguments()
            self._board[DEADLINE] = 0
            memory.wait_for_room()
            self._restart_clock()
        if memory.limit is not None:
            memory.apply_allowance()
        if memory.is_gpu:
            now = monotonic_ns()
            if now - self._finished_at > _BACK_TO_BACK_NS or now - self._read_at > _BUSY_READINGS_NS:
                self._read_at = now
                memory.take_reading(now)
        return handler.run(*args, **kwargs)

    def _pack(self, handler: Handler, result: object) -> Parcel:
        self._context.check()
        return self._outbox.pack(result, self._largest_result, handler.result_label)

    def _stream(self, handler: Handler, items: Iterator[Any], item: object) -> None:
        self._credit = STREAM_WINDOW
        try:
            while item is not handlers.FINISHED:
                parcel = self._pack(handler, item)
                self._board[DEADLINE] = 0  # A slow reader is no fault of the worker's.
                self._forwarder.tell(Yielded(parcel), self._files_of(parcel))
                is_wanted = self._await_credit()
                self._restart_clock()
                if not is_wanted:
                    break
                item = handler.advance(items)
        finally:
            self._credit = None
            if close := getattr(items, "close", None):
                close()
        self._context.check()

    def _await_credit(self) -> bool:
        self._credit = self._credit and self._credit - 1
        while self._listen(0):
            pass
        if self._credit == 0:
            self._board[PAUSED] = monotonic_ns()
            while self._credit == 0:
                self._listen(_TRIM_MS)
            self._board[PAUSED] = 0
        return self._credit is not None

    def _restart_clock(self) -> None:
        self._board[DEADLINE] = self._timeout and monotonic_ns() + self._timeout
