"""``map`` and ``map_unordered``."""

import math
import queue
from collections.abc import Callable, Iterator
from typing import Any

from oakum.core.errors import Unavailable
from oakum.service.client.request import BlockingRequest, Outcome
from oakum.service.client.session import Session
from oakum.service.protocol import CPU, Plan, Submit
from oakum.service.status import Summary
from oakum.service.transport.blocks import size_of

# So many items are in flight for each worker, so that none waits for its next.
_DEPTH = 4
# Behind a slow item, so many more may finish and wait for their turn, within `queue_bytes`.
_MOST_AHEAD = 1024


class _Item(BlockingRequest):
    is_patient = True
    error: Exception | None = None
    """Why it could not be sent."""
    size = 0

    def __init__(self, index: int, ended: "queue.SimpleQueue[_Item]") -> None:
        super().__init__()
        self.index, self._ended = index, ended

    def finish(self, outcome: Outcome) -> None:
        if self.outcome is None:
            self.outcome = outcome
            self._ended.put(self)


class Map:
    def __init__(self, session: Session, make_message: Callable[[], Submit], return_exceptions: bool) -> None:
        self._session, self._make_message, self._returns_exceptions = session, make_message, return_exceptions
        self._model = make_message()
        self._ended: queue.SimpleQueue[_Item] = queue.SimpleQueue()
        self._running: dict[int, _Item] = {}
        self._finished: dict[int, _Item] = {}
        self._finished_bytes = 0
        self._summary: Summary | None = None
        self._width, self._enough = 1, math.inf
        """Under that summary: the most items to have in flight, and how many fill every worker's batch."""

    def run(self, items: Iterator[tuple[Any, ...]], *, is_ordered: bool) -> Iterator[tuple[int, Any]]:
        self._session.refuse_to_block()
        sent = yielded = 0
        ending: Exception | None = None
        try:
            while True:
                if ending is None and self._has_room(is_held_up=is_ordered and yielded not in self._finished):
                    try:
                        self._send(sent, next(items))
                        sent += 1
                    except Exception as error:  # The items before it have run, and their results come first.
                        ending = error
                elif (index := yielded if is_ordered else next(iter(self._finished), None)) in self._finished:
                    yielded += 1
                    yield index, self._read(index)
                elif self._running:
                    self._await_any()
                elif isinstance(ending, StopIteration):
                    return
                else:
                    raise ending  # type: ignore[misc]
        finally:
            ending = None  # Its traceback holds this frame.
            for item in reversed(self._running.values()):
                self._session.withdraw(item)
            self._running, self._finished = {}, {}

    def _has_room(self, *, is_held_up: bool) -> bool:
        """Results that are ready count as in flight, unless a slow item keeps them from being yielded."""
        if not is_held_up:
            return len(self._running) + len(self._finished) < self._window()
        most_bytes = self._session.plan.queue_bytes if self._session.plan else 0
        may_hold_more = len(self._finished) < _MOST_AHEAD and self._finished_bytes <= most_bytes
        return may_hold_more and len(self._running) < self._window()

    def _send(self, index: int, arguments: tuple[Any, ...]) -> None:
        item = self._running[index] = _Item(index, self._ended)
        try:
            connection = self._session.submit(item, self._make_message(), (arguments, {}))
            if connection is not None and len(connection.requests) >= self._enough:
                self._session.defer(item)
            else:
                self._session.send(item, connection)
        except Exception as error:
            item.error = error
            self._finished[index] = self._running.pop(index)

    def _await_any(self) -> None:
        if self._ended.empty() and self._session.deferred:
            self._session.send_deferred()
        self._session.wait(next(iter(self._running.values())), self._collect)

    def _collect(self, seconds: float | None) -> bool:
        try:
            item = self._ended.get(timeout=seconds)
        except queue.Empty:
            return False
        self._finished[item.index] = self._running.pop(item.index)
        item.size = size_of(getattr(item.outcome.message, "parcel", None) or b"")  # type: ignore[union-attr]
        self._finished_bytes += item.size
        return True

    def _read(self, index: int) -> Any:
        item = self._finished.pop(index)
        self._finished_bytes -= item.size
        try:
            if item.error is not None:
                raise vars(item).pop("error")
            return item.outcome.read()  # type: ignore[union-attr]
        except Exception as error:
            if self._returns_exceptions and not isinstance(error, Unavailable):
                return error
            raise

    def _window(self) -> int:
        """How many items to have in flight. They must not use up each other's ``wait``."""
        session = self._session
        connection, plan = session.connection, session.plan
        if plan is None or session.outbox.lent_bytes > plan.queue_bytes:
            return 1
        summary = connection.page.summary() if connection and connection.page else Summary()
        if summary is not self._summary:
            self._summary = summary
            self._width, self._enough = self._measure(plan, summary)
        return self._width

    def _measure(self, plan: Plan, summary: Summary) -> tuple[int, float]:
        rules = summary.methods.get(self._model.method, plan.rules)
        wait = rules.wait if self._model.wait is None else self._model.wait
        active = [device for _, device, role in summary.workers if role == "active"]
        lanes, batch = len(active) * plan.concurrency, rules.batch or 1
        if wait is None or wait == math.inf or "busy" in rules.fallback:
            width = min(_DEPTH * (lanes + 1), lanes + plan.queue) + min(2 * lanes * (batch - 1), plan.queue)
            return width, lanes * batch if lanes and batch > 1 else math.inf
        cap = rules.cpu_slots if summary.devices == (CPU,) else rules.slots
        lanes = plan.concurrency * sum(device in summary.devices for device in active)
        lanes = max(1, min(lanes, cap.count * len(summary.devices) if cap else lanes))
        return lanes * (batch if wait else 1), math.inf
