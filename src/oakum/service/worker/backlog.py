"""The requests that a worker has been sent and has not started. It cuts the batches."""

import math
import time
from collections import deque
from collections.abc import Callable

from oakum.service.worker.handlers import Handler, Handlers
from oakum.service.worker.request import UNANSWERED, Request
from oakum.service.worker.running import Runner


class Backlog:
    """One thread may add to ``arrivals`` while another takes."""

    def __init__(self, runner: Runner, handlers: Handlers, forget: Callable[[Request], None]) -> None:
        self.arrivals: deque[Request] = deque()
        self.due = math.inf
        """After ``take`` has found nothing: when a batch's ``max_wait`` ends."""
        self.running: set[Handler] = set()
        """The batched methods that may run one batch at a time, and have one running."""
        self._runner, self._tickets, self._handlers, self._forget = runner, runner.tickets, handlers, forget
        self._waiting: dict[Request, None] = {}
        self._has_priorities = False

    def take(self) -> tuple[list[Request], Handler | None] | None:
        """The first request that can run, by priority and then by age, or its batch, started.

        The handler is for a batch.
        """
        waiting, self.due = self._waiting, math.inf
        while self.arrivals:
            request = self.arrivals.popleft()
            if self._handlers.has_batches:
                waiting[request] = None
                self._has_priorities = self._has_priorities or bool(request.priority)
            elif self._tickets.start(request.ticket):
                return [request], None
            else:
                self._forget(request)
        return self._take_waiting() if waiting else None

    def _take_waiting(self) -> tuple[list[Request], Handler | None] | None:
        if self._has_priorities:
            self._waiting = dict.fromkeys(sorted(self._waiting, key=lambda request: -request.priority))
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

    def _examine(self, method: str, handler: Handler) -> list[Request]:
        """Those that are waiting for that method. Or only one, which is started, if it has an error."""
        requests, fresh = [], []
        for request in [
            each for each in self._waiting if each.order.method == method and not each.order.is_stream
        ]:
            is_fresh = request.traits is None
            if self._tickets.is_recalled(request.ticket) or (
                is_fresh and not self._runner.examine(request, handler)
            ):
                del self._waiting[request]
                self._forget(request)
            elif request.entry is not UNANSWERED:
                requests = [request]
                break
            else:
                requests.append(request)
                fresh += [request] * is_fresh
        if handler.merger is not None and handler.merger.has_callbacks:
            self._runner.check_examined(fresh)
        return requests

    def _cut(self, method: str, handler: Handler) -> list[Request]:
        assert handler.merger is not None
        requests = self._examine(method, handler)
        if requests and requests[0].entry is not UNANSWERED:
            del self._waiting[requests[0]]
            return requests
        while requests:
            batch, others, is_full = handler.merger.choose(requests)
            due = min(request.order.arrived for request in batch) + handler.merger.batching.max_wait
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
