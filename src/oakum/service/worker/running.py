"""Runs a request, a stream or a batch, and sends the replies. Several threads may do so at once."""

import contextlib
import contextvars
import os
from collections.abc import Callable, Iterator
from time import monotonic_ns
from typing import Any

from oakum.core.errors import OutOfMemory
from oakum.core.events import emit
from oakum.frameworks.sending import Row
from oakum.service import errors, weights
from oakum.service.board import MUST_WAIT, Tickets
from oakum.service.protocol import Block, PackedError, Parcel, Replies, Reply, Yielded
from oakum.service.stderr import Phases
from oakum.service.transport.channel import File
from oakum.service.transport.outbox import Outbox
from oakum.service.worker import advice, batches, handlers
from oakum.service.worker.context import ContextWatch
from oakum.service.worker.forwarding import Forwarder, Speaker, speaker
from oakum.service.worker.handlers import Handler, Handlers
from oakum.service.worker.memory import DeviceMemory
from oakum.service.worker.request import UNANSWERED, Request

# The GPU idles during a reading of its memory, so they are rare while requests follow each other closely.
_BACK_TO_BACK_NS = 1_000_000
_BUSY_READINGS_NS = 500_000_000


class Runner:
    await_credit: Callable[[Request, int], None]
    """The server's. It returns once a stream that has sent so many items may go on, or has been closed."""

    def __init__(
        self,
        board: memoryview,
        forwarder: Forwarder,
        memory: DeviceMemory,
        table: Handlers,
        largest_result: int,
    ) -> None:
        self.outbox, self.tickets = Outbox(replies=True), Tickets(board)
        self.finished_at = 0
        self._board, self._forwarder, self._memory = board, forwarder, memory
        self._handlers, self._largest_result = table, largest_result
        self._watch = ContextWatch(memory.device, board, forwarder)
        self._phases = Phases(board)
        self._phases.advance()
        # What load set holds for every request, and what a request sets holds for that one alone.
        self._context = contextvars.copy_context()
        self._running: set[Speaker] = set()
        self._read_at = 0

    def examine(self, request: Request, handler: Handler) -> bool:
        """It counts as started meanwhile, since unpickling, ``key`` and ``size`` may crash or hang."""
        assert handler.merger is not None
        if not self.tickets.start(request.ticket):
            return False
        if request.timeout:
            self._start_clocks([request])
        try:
            context = self._context.copy()
            args, kwargs = context.run(request.read_arguments)
            request.traits = context.run(handler.merger.examine, args, kwargs)
            if handler.merger.has_callbacks or request.names_code:  # Which may have written to stderr.
                self._phases.advance()
            self.tickets.put_back(request.ticket)
        except SystemExit:
            raise
        except BaseException as error:
            request.entry = error
        return True

    def run(self, requests: list[Request], batched: Handler | None) -> None:
        if batched is None:
            self._step(requests, self._answer, None)
            return
        parts, was_whole = [requests], True
        while parts:
            rest = self._step(parts.pop(), self._answer_batch, batched)
            if was_whole and len(rest) > 1:
                was_whole = False
                emit("isolate", self._memory.device, batched.name, "exception", requests=len(requests))
            parts += reversed(rest)

    def _step(
        self, requests: list[Request], work: Callable[..., Any], handler: Handler | None
    ) -> list[list[Request]]:
        """One run of the user's code. Returns the batches that are still to run."""
        if self._watch.is_reporting():
            self._watch.check()
        self._phases.advance()
        self._start_clocks(requests)
        # What a batch of several says may be about any of them, so only the owner hears it.
        own, context = Speaker(requests[0].ticket if len(requests) == 1 else 0), self._context.copy()
        context.run(speaker.set, own)
        self._running.add(own)
        replies, size, rest = context.run(work, requests, handler)
        if self._forwarder.is_forked:  # The request forked, and its child has returned too.
            os._exit(0)
        context.run(self._forwarder.flush)
        del context  # It may hold the arguments.
        own.ticket = 0
        self._running.discard(own)
        self._stop_clocks(requests)
        answered = {reply.ticket for reply in replies}
        for request in requests:
            if request.ticket in answered:
                request.close()
        # Other requests' memory would look as if it had been kept.
        kept = self._memory.kept_memory() if replies and self._memory.ran_out and not self._running else 0
        self._phases.advance()
        if replies:
            has_block = any(type(reply.parcel) is Block for reply in replies)
            self._forwarder.tell(Replies(replies, size, kept), self._arena() if has_block else ())
        self.finished_at = monotonic_ns()
        return rest  # type: ignore[no-any-return]

    def _answer(self, requests: list[Request], _: None) -> tuple[list[Reply], int, tuple[()]]:
        [request], handler, has_yielded = requests, None, False
        try:
            if request.entry is not UNANSWERED:
                raise request.entry
            handler = self._handlers.get(request.order.method, request.order.is_stream)
            handlers.read_arguments.set(request.take_arguments)
            request.read_arguments()
            result = self._call(requests, handler, lambda: _call_with(handler, request))
            if not request.order.is_stream:
                self._watch.check()
                return [Reply(request.ticket, self._pack(handler, result))], 0, ()
            has_yielded = True
            self._stream(request, handler, *result)
            return [Reply(request.ticket)], 0, ()
        except SystemExit:
            raise
        except BaseException as error:
            return (
                [Reply(request.ticket, None, *self._failure(error, None if has_yielded else handler))],
                0,
                (),
            )

    def _answer_batch(
        self, requests: list[Request], handler: Handler
    ) -> tuple[list[Reply], int, list[list[Request]]]:
        trial, replies, parts = batches.Trial(), list[Reply](), []
        try:
            self._call(requests, handler, lambda: handler.run(batches.unanswered(requests), trial))
            self._watch.check()
        except SystemExit:
            raise
        except BaseException as error:
            self._watch.check(error)
            left = batches.unanswered(requests)
            failed = [each for each in trial.requests if each.entry is UNANSWERED] or left
            if len(failed) == 1 or (trial.requests and not handler.policy.retry):
                failure = self._failure(error, handler)
                replies = [Reply(request.ticket, None, *failure) for request in failed]
            else:
                parts = [failed[: len(failed) // 2], failed[len(failed) // 2 :]]
            if untried := [request for request in left if request not in failed]:
                parts.append(untried)
        failures: dict[int, tuple[PackedError, bool]] = {}
        for request in requests:
            if isinstance(entry := request.entry, BaseException):
                if id(entry) not in failures:
                    failures[id(entry)] = self._failure(entry, handler)
                replies.append(Reply(request.ticket, None, *failures[id(entry)]))
            elif entry is not UNANSWERED:
                replies.append(self._reply_with(request, handler))
        return replies, trial.largest, parts

    def _reply_with(self, request: Request, handler: Handler) -> Reply:
        try:
            return Reply(request.ticket, self._pack(handler, request.entry))
        except Exception as error:
            return Reply(request.ticket, None, *self._failure(error, None))

    def _failure(self, error: BaseException, handler: Handler | None) -> tuple[PackedError, bool]:
        """The error, and whether the request may go to the CPU, which it cannot without a ``handler``."""
        self._watch.check(error)
        weights.explain(error)
        if self._memory.is_gpu:
            advice.explain_request(error)
        may_divert = False
        if isinstance(error, OutOfMemory) and error.device != "cpu":
            self._memory.ran_out = True
            if handler is not None and self._memory.is_gpu:
                policy, has_run = handler.policy, error.__cause__ is not None
                may_divert = "out_of_memory" in policy.fallback and (policy.retry or not has_run)
        return errors.pack(error), may_divert

    def _call(self, requests: list[Request], handler: Handler, attempt: Callable[[], Any]) -> Any:
        memory = self._memory
        if self._board[MUST_WAIT]:
            # A worker that is exiting still has its memory, and these requests should not fail for that.
            if handler.policy.retry:
                with contextlib.suppress(OutOfMemory):
                    return attempt()
            self._stop_clocks(requests)
            memory.wait_for_room()
            self._start_clocks(requests)
        if memory.limit is not None:
            memory.apply_allowance()
        if memory.is_gpu and len(self._running) == 1:
            now = monotonic_ns()
            if now - self.finished_at > _BACK_TO_BACK_NS or now - self._read_at > _BUSY_READINGS_NS:
                self._read_at = now
                memory.take_reading(now)
        return attempt()

    def _pack(self, handler: Handler, result: object) -> Parcel:
        if type(result) is Row and len(parcel := result.pickled()) <= self._largest_result:
            return parcel
        return self.outbox.pack(result, self._largest_result, handler.result_label)

    def _arena(self) -> list[File]:
        return list(filter(None, [self.outbox.file]))

    def _stream(self, request: Request, handler: Handler, items: Iterator[Any], item: object) -> None:
        sent = 0
        try:
            while item is not handlers.FINISHED:
                self._watch.check()
                parcel, sent = self._pack(handler, item), sent + 1
                self._stop_clocks([request])  # A slow reader is no fault of the worker's.
                self._forwarder.tell(
                    Yielded(request.ticket, parcel), self._arena() if type(parcel) is Block else ()
                )
                self.await_credit(request, sent)
                self._start_clocks([request])
                if request.is_closed:
                    break
                item = handler.advance(items)
        finally:
            if close := getattr(items, "close", None):
                close()
        self._watch.check()

    def _start_clocks(self, requests: list[Request]) -> None:
        now = monotonic_ns()
        for request in requests:
            if request.timeout:
                self.tickets.set_deadline(request.ticket, now + request.timeout)

    def _stop_clocks(self, requests: list[Request]) -> None:
        for request in requests:
            if request.timeout:
                self.tickets.set_deadline(request.ticket, 0)


def _call_with(handler: Handler, request: Request) -> Any:
    args, kwargs = request.take_arguments()
    return handler.run(*args, **kwargs)
