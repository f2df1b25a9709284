"""The requests that a worker has been sent and has not started. It cuts the batches."""

import math
import time
from collections import deque
from collections.abc import Callable

from oakum.service.board import Tickets
from oakum.service.worker.handlers import Handler, Handlers
from oakum.service.worker.request import UNANSWERED, Request


class Backlog:
    """One thread may add to ``arrivals`` while another takes."""

    def __init__(
        self,
        tickets: Tickets,
        handlers: Handlers,
        examine: Callable[[Request, Handler], bool],
        forget: Callable[[Request], None],
    ) -> None:
        """``examine`` sets a request's ``traits``, or else its error. It returns False if it was recalled."""
        self.arrivals: deque[Request] = deque()
        self.due = math.inf
        """After ``take`` has found nothing: when a batch's ``max_wait`` ends."""
        self.running: set[Handler] = set()
        """The batched methods that may run one batch at a time, and have one running."""
        self._tickets, self._handlers, self._examine, self._forget = tickets, handlers, examine, forget
        self._waiting: dict[Request, None] = {}

    def take(self) -> tuple[list[Request], Handler | None] | None:
        """The oldest request that can run, or its batch, started. The handler is for a batch."""
        waiting, self.due = self._waiting, math.inf
        while self.arrivals:
            request = self.arrivals.popleft()
            if self._handlers.has_batches:
                waiting[request] = None
            elif self._tickets.start(request.ticket):
                return [request], None
            else:
                self._forget(request)
        return self._take_waiting() if waiting else None

    def _take_waiting(self) -> tuple[list[Request], Handler | None] | None:
        waiting = self._waiting
        passed: set[str] = set()
        for request in list(waiting):
            method = request.order.method
            if request not in waiting or (method in passed and not request.order.is_stream):
                continue
            handler = None if request.order.is_stream else self._handlers.find_batched(method)
            if handler is None:
                if self._start([request]):
                    return [request], None
            elif handler not in self.running and (batch := self._cut(method, handler)):
                if batch[0].entry is not UNANSWERED:
                    return batch, None
                if handler.is_capped:
                    self.running.add(handler)
                return batch, handler
            else:
                passed.add(method)
        return None

    def _cut(self, method: str, handler: Handler) -> list[Request]:
        requests, is_recalled = [], self._tickets.is_recalled
        for request in [each for each in self._waiting if each.order.method == method]:
            if request.order.is_stream:
                continue
            if is_recalled(request.ticket) or (
                request.traits is None and not self._examine(request, handler)
            ):
                del self._waiting[request]
                self._forget(request)
            elif request.entry is not UNANSWERED:
                del self._waiting[request]
                return [request]
            else:
                requests.append(request)
        assert handler.merger is not None
        while requests:
            batch, others, is_full = handler.merger.choose(requests)
            due = batch[0].order.arrived + handler.merger.batching.max_wait
            if not is_full and time.monotonic() < due:
                self.due, requests = min(self.due, due), others
            elif batch := self._start(batch):
                return batch
            else:
                requests = [request for request in requests if request in self._waiting]
        return []

    def _start(self, requests: list[Request]) -> list[Request]:
        started = []
        for request in requests:
            del self._waiting[request]
            if self._tickets.start(request.ticket):
                started.append(request)
            else:
                self._forget(request)
        return started
