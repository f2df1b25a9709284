"""Runs a request, a stream or a batch, and sends the replies. Several threads may do so at once."""

import contextlib
import contextvars
import os
from collections.abc import Callable, Iterator
from functools import partial
from time import monotonic_ns
from typing import Any, TypeVar

from oakum import _native
from oakum.core.errors import OutOfMemory, TooLarge
from oakum.core.events import emit
from oakum.frameworks.sending import Row
from oakum.recovery.batches import Arguments
from oakum.service import errors, tracing, weights
from oakum.service.board import MUST_WAIT, Tickets
from oakum.service.current import Scope, scope
from oakum.service.protocol import Block, PackedError, Parcel, Replies, Reply, Yielded
from oakum.service.stderr import Phases
from oakum.service.transport.channel import File
from oakum.service.transport.outbox import Outbox
from oakum.service.worker import advice, batches, handlers, plain
from oakum.service.worker.context import ContextWatch
from oakum.service.worker.forwarding import Forwarder
from oakum.service.worker.handlers import Handler, Handlers
from oakum.service.worker.memory import DeviceMemory
from oakum.service.worker.request import UNANSWERED, Request

A = TypeVar("A")
R = TypeVar("R")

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
        stderr: int,
    ) -> None:
        self.outbox, self.tickets = Outbox(replies=True), Tickets(board)
        self.finished_at, self.device, self.forwarder = 0, memory.device, forwarder
        self._board, self._memory = board, memory
        self._handlers, self._largest_result = table, largest_result
        self._watch = ContextWatch(memory.device, board, forwarder)
        self._phases = Phases(board, stderr)
        self._phases.advance()
        # What load set holds for every request, and what a request sets holds for that one alone.
        self._context = contextvars.copy_context()
        self._running: set[Scope] = set()
        self._read_at = 0

    def examine(self, request: Request, handler: Handler) -> bool:
        """Sets its ``traits``, or else its error. False if it has been recalled.

        It counts as started meanwhile, since unpickling, ``key`` and ``size`` may crash or hang.
        """
        assert handler.merger is not None
        if not (handler.merger.has_callbacks or request.names_code):  # Then none of the user's code runs.
            try:
                request.traits = handler.merger.examine(*request.read_arguments())
                return True
            except Exception:  # It is met again below.
                pass
        if not self.tickets.start(request.ticket):
            return False
        if request.timeout:
            self._start_clocks([request])
        try:
            request.fit = handler.interface.fit if request.is_plain else None
            context = self._context.copy()
            args, kwargs = context.run(request.read_arguments)
            request.traits = context.run(handler.merger.examine, args, kwargs)
            self._phases.advance()  # The user's code may have written to stderr.
            self.tickets.put_back(request.ticket)
        except SystemExit:
            raise
        except BaseException as error:
            request.entry = error
        return True

    def check_examined(self, requests: list[Request]) -> None:
        """Their ``key`` or ``size`` may have killed the context, unnoticed so far. Then they are suspects."""
        if self._memory.is_gpu and requests:
            started = [request for request in requests if self.tickets.start(request.ticket)]
            self._watch.check()
            for request in started:
                self.tickets.put_back(request.ticket)

    def run_one(self, request: Request) -> None:
        requests = [request]
        reply = self._context.copy().run(self._step, requests, self._answer, request)
        request.close()
        self._send([reply], 0, type(reply.parcel) is Block)

    def run_batch(self, requests: list[Request], handler: Handler) -> None:
        """A part that raises is halved, until each guilty request stands alone."""
        parts, is_whole = [requests], True
        while parts:
            part, trial = parts.pop(), batches.Trial(partial(self._reply_with, handler, {}))
            work = partial(self._answer_batch, handler, trial)
            replies, rest = self._context.copy().run(self._step, part, work, part)
            if is_whole and len(rest) > 1:
                is_whole = False
                emit("isolate", self._memory.device, handler.name, "exception", requests=len(requests))
            parts += reversed(rest)
            for request in replies:
                request.close()
            has_block = any(type(reply.parcel) is Block for reply in replies.values())
            self._send(list(replies.values()), trial.largest, has_block)

    def _step(self, requests: list[Request], work: Callable[[A], R], argument: A) -> R:
        """One run of the user's code, in a context of its own."""
        if self._watch.is_reporting():
            self._watch.check()
        self._phases.advance()
        self._start_clocks(requests)
        # What a batch of several says may be about any of them, so only the owner hears it.
        scope.set(own := Scope(requests[0].ticket if len(requests) == 1 else 0, requests))
        if own.ticket and (extras := requests[0].order.extras):
            if extras.levels:
                self.forwarder.follow_callers()
            if extras.trace:
                tracing.resume(extras.trace)
        self._running.add(own)
        outcome = work(argument)
        if self.forwarder.is_forked:  # The request forked, and its child has returned too.
            os._exit(0)
        self.forwarder.flush()
        own.ticket, own.requests = 0, ()
        self._running.discard(own)
        self._stop_clocks(requests)
        return outcome

    def _send(self, replies: list[Reply], batch: int, has_block: bool) -> None:
        self._phases.advance()
        if replies:
            # Other requests' memory would look as if it had been kept.
            kept = self._memory.kept_memory() if self._memory.ran_out and not self._running else 0
            self.forwarder.tell(
                Replies(replies, batch, kept, self._memory.is_too_large()), self._arena() if has_block else ()
            )
        self.finished_at = monotonic_ns()

    def _answer(self, request: Request) -> Reply:
        handler, is_final, order = None, False, request.order
        try:
            if request.entry is not UNANSWERED:
                raise request.entry
            handler = self._handlers.get(order.method, order.is_stream)
            if request.is_plain:
                request.fit = handler.interface.fit
            handlers.read_arguments.set(request.take_arguments)
            result = self._call([request], handler, request.take_arguments)
            is_final = order.is_stream or not handler.policy.retry
            if not order.is_stream:
                self._watch.check()
                return Reply(request.ticket, self._pack(request, handler, result))
            self._stream(request, handler, *result)
            return Reply(request.ticket)
        except SystemExit:
            raise
        except BaseException as error:
            return Reply(request.ticket, None, *self._failure(error, None if is_final else handler))

    def _answer_batch(
        self, handler: Handler, trial: batches.Trial, requests: list[Request]
    ) -> tuple[dict[Request, Reply], list[list[Request]]]:
        """The replies, and the parts that are still to run."""
        parts: list[list[Request]] = []
        try:
            self._call(requests, handler, lambda: ((batches.unanswered(requests), trial), {}))
            self._watch.check()
        except SystemExit:
            raise
        except BaseException as error:
            self._watch.check(error)
            left = batches.unanswered(requests)
            failed = [each for each in trial.requests if each.entry is UNANSWERED] or left
            if len(failed) <= 1 or (trial.requests and not handler.policy.retry):
                failure = self._failure(error, handler)
                for request in failed:
                    request.entry = Reply(request.ticket, None, *failure)
            else:
                parts = [failed[: len(failed) // 2], failed[len(failed) // 2 :]]
            if untried := [request for request in left if request not in failed]:
                parts.append(untried)
        return {request: request.entry for request in requests if request.entry is not UNANSWERED}, parts

    def _reply_with(
        self, handler: Handler, failures: dict[int, Any], request: Request, entry: object
    ) -> Reply:
        """``failures`` remembers each error that has been packed, since a whole batch may have the same."""
        if isinstance(entry, BaseException):
            if id(entry) not in failures:
                failures[id(entry)] = entry, self._failure(entry, handler)
            return Reply(request.ticket, None, *failures[id(entry)][1])
        try:
            return Reply(request.ticket, self._pack(request, handler, entry))
        except Exception as error:
            return Reply(request.ticket, None, *self._failure(error, None))

    def _failure(self, error: BaseException, handler: Handler | None) -> tuple[PackedError, bool, bool]:
        """The rest of a ``Reply``. Without a ``handler`` the request cannot run again."""
        self._watch.check(error)
        weights.explain(error)
        if self._memory.is_gpu:
            advice.explain_request(error)
        may_divert = gave_way = False
        if isinstance(error, OutOfMemory) and error.device != "cpu":
            self._memory.ran_out = True
            has_run = error.__cause__ is not None
            if handler is not None and self._memory.is_gpu and (handler.policy.retry or not has_run):
                may_divert = "out_of_memory" in handler.policy.fallback
                if not isinstance(error, TooLarge):
                    gave_way, _ = _native.recent_refusal() or (False, "")
        return errors.pack(error), may_divert, gave_way

    def _call(self, requests: list[Request], handler: Handler, arguments: Callable[[], Arguments]) -> Any:
        memory, (args, kwargs) = self._memory, arguments()
        if self._board[MUST_WAIT]:
            # A worker that is exiting still has its memory, and these requests should not fail for that.
            if handler.policy.retry:
                with contextlib.suppress(OutOfMemory):
                    return handler.run(*args, **kwargs)
                args, kwargs = arguments()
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
        return handler.run(*args, **kwargs)

    def _pack(self, request: Request, handler: Handler, result: object) -> Parcel:
        if request.is_plain:
            result = plain.flatten(result)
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
                parcel, sent = self._pack(request, handler, item), sent + 1
                self._stop_clocks([request])  # A slow reader is no fault of the worker's.
                self.forwarder.tell(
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
        for request in requests:
            if request.timeout:
                self.tickets.set_deadline(request.ticket, deadline := monotonic_ns() + request.timeout)
                request.deadline = deadline / 1e9

    def _stop_clocks(self, requests: list[Request]) -> None:
        for request in requests:
            if request.timeout:
                self.tickets.set_deadline(request.ticket, 0)
