"""The queue. It keeps every request until it is answered, and hands each to a worker."""

import itertools
import math
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

from oakum.core.errors import Busy, Unavailable
from oakum.core.locks import new_lock
from oakum.core.sizes import format_size
from oakum.service.caller.link import Link
from oakum.service.caller.request import Request
from oakum.service.caller.routing import Router
from oakum.service.errors import from_problem
from oakum.service.messages import CPU, Interrupt, Need, Problem, Rules, Status
from oakum.service.transport import Outbox

Failures = list[tuple[Request, BaseException]]

# No message says that another caller has taken or freed a worker, so the boards are read this often.
_LOOK_SECONDS = 0.01


class Limits(NamedTuple):
    name: str
    rules: Rules
    queue: int
    queue_bytes: int
    timeout: float | None


class Dispatcher:
    """Hold ``lock`` to call any method. Failures are returned, to be delivered once it is released."""

    def __init__(
        self, limits: Limits, outbox: Outbox, post: Callable[[object], None], wake: Callable[[], None]
    ) -> None:
        self.lock = new_lock()
        self.router = Router(limits.rules)
        self.links: dict[int, Link] = {}
        self.requests: dict[int, Request] = {}
        """Queued or sent."""
        self.refusal: str | None = None
        self.next_expiry = math.inf
        self.room = threading.Condition(self.lock)
        self.room_wanted = 0
        self._limits, self._outbox, self._post, self._wake = limits, outbox, post, wake
        self._queue: OrderedDict[int, Request] = OrderedDict()
        self._tickets = itertools.count(1)
        self._bytes = 0
        self._needed: set[str] = set()
        self._recalling: Link | None = None
        self._has_stopped = False

    # Coming in

    def admit(self, request: Request, may_be_direct: bool = False) -> None:
        """Raises if it is refused. Nothing in the queue could use an idle worker, so this is no jumping."""
        if self.refusal is not None:
            raise Unavailable(self.refusal)
        request.arrived = time.monotonic()
        if problem := self.router.plan(request):
            raise from_problem(problem)
        link = self.router.find_idle(request)
        if link is None and (error := self.why_full(request.size)):
            raise error
        request.ticket = next(self._tickets)
        self._bytes += request.size
        self.requests[request.ticket] = request
        if link is not None:
            request.is_direct = may_be_direct
        elif not self._queue:
            link = self.router.find_busy(request)
        if self.router.may_be_stranded(request):
            if request.is_direct:
                request.patience = _LOOK_SECONDS
            else:
                self._look_soon()
        if link is not None:
            link.send(request)
        else:
            self._queue[request.ticket] = request
            self._attend_to(request)

    def why_full(self, size: int) -> Busy | None:
        limits = self._limits
        if len(self.requests) < limits.queue and self._bytes + size <= limits.queue_bytes:
            return None
        running = self.running()
        count, held = len(self.requests) - len(running), self._bytes - sum(each.size for each in running)
        if count >= limits.queue:
            full = f"{count} requests are waiting, and queue={limits.queue}"
        elif held + size > limits.queue_bytes:
            full = (
                f"its {format_size(size)} would join {format_size(held)} that are waiting, and "
                f"queue_bytes is {format_size(limits.queue_bytes)}"
            )
        else:
            return None
        return Busy(f"{limits.name} did not take the request: {full}. Try again later, or use .map(items).")

    def running(self) -> list[Request]:
        return [head for link in list(self.links.values()) if (head := link.head())]

    # Going out

    def retire(self, request: Request) -> bool:
        """Forgets a request that no worker will start. Returns whether anyone is waiting for its outcome."""
        self._unlink(request)
        if self.requests.pop(request.ticket, None) is None:
            return False
        self._queue.pop(request.ticket, None)
        self._bytes -= request.size
        self._outbox.release(request.parcel)
        if self.room_wanted:
            self.room.notify_all()
        if self.refusal is not None:
            self._wake()
        return not request.is_unheard

    def withdraw(self, request: Request, *, interrupt: bool = False) -> None:
        """Drops it if it has not started. Otherwise it finishes unheard, or its worker is interrupted."""
        request.is_unheard, request.is_direct = True, False
        if interrupt:
            self._mend()
        if getattr(request, "ticket", None) not in self.requests:
            self.pump()
            return
        link = request.link
        if link is not None and link.verdicts is None:
            self._recall(link)
        if request.link is None or request.link.verdicts is not None:
            self.retire(request)
        elif interrupt:
            self._post(Interrupt(request.link.worker, request.ticket))
        elif request.is_stream:
            request.link.give_credit(request.ticket, 0)
        self.pump()
        self._wake()

    def loosen(self, request: Request) -> None:
        """For a direct request's own thread: if no worker has read it, it becomes one that can be moved."""
        link = request.link
        if link is not None and link.verdicts is None:
            self._recall(link, loose=request)
            self.pump()
            self._look_soon(0)

    def divert(self, request: Request, source: str) -> Failures:
        request.pinned, request.diversion, request.has_overflowed = CPU, (source, "out_of_memory"), True
        return self.requeue([request])

    def requeue(self, requests: list[Request]) -> Failures:
        """Puts requests that have been sent back at the front."""
        self._put_back(requests)
        failures = self._replan([request for request in requests if request.ticket in self._queue])
        self.pump()
        return failures

    def pump(self) -> None:
        router, queue = self.router, self._queue
        if queue:
            self._fill()
        if len(router.active) > 1 and (idle := {link.place for link in router.active if not link.sent}):
            # A request must not wait behind a slow one while another worker has nothing to do.
            for link in router.active:
                if len(link.sent) > 1 and not idle.isdisjoint(next(reversed(link.sent.values())).places):
                    self._recall(link)
                    self._fill()
        while queue and (busy := router.find_busy(first := next(iter(queue.values())))):
            busy.send(first)
            del queue[first.ticket]

    # Changes

    def update(self, status: Status | None) -> Failures:
        roles = {worker: role for worker, _, _, role in status.workers} if status else {}
        before = self.router.active
        self.router.update(
            status, [link for link in self.links.values() if roles.get(link.worker) == "active"]
        )
        for link in before:
            if link not in self.router.active and link.verdicts is None:
                self._recall(link)
        self._needed.clear()
        failures = self._replan(list(self._queue.values()))
        self.pump()
        if any(map(self.router.may_be_stranded, self.requests.values())):
            self._look_soon()
        return failures

    def disconnect(self, link: Link, verdicts: dict[int, Problem]) -> Failures:
        """The link has ended. Requests without a verdict had not started, and wait for ``update``."""
        link.verdicts = verdicts
        del self.links[link.worker]
        self.router.active = [other for other in self.router.active if other is not link]
        link.hang_up()
        # A direct request's own thread settles it, since the reply may be waiting on the line.
        failures = self.settle([request for request in link.sent.values() if not request.is_direct])
        if not link.sent:
            link.close()
        return failures

    def settle(self, requests: list[Request]) -> Failures:
        failures: Failures = []
        for request in reversed(requests):
            assert request.link is not None
            problem = (request.link.verdicts or {}).get(request.ticket)
            if problem is None:
                self._put_back([request])
            elif self.retire(request):
                failures.append((request, from_problem(problem)))
        return failures

    def expire(self, now: float) -> Failures:
        failures: Failures = []
        self.next_expiry = math.inf
        self._recall_stranded(now)
        for request in list(self._queue.values()):
            if request.expires > now:
                self.next_expiry = min(self.next_expiry, request.expires)
            elif "busy" in request.rules.fallback:
                request.has_overflowed = True
                failures += self._replan([request])
            elif self.retire(request):
                failures.append((request, self._too_long(request)))
        self.pump()
        if any(map(self.router.may_be_stranded, self.running())):
            self.next_expiry = min(self.next_expiry, now + _LOOK_SECONDS)
        return failures

    def stop(self, reason: str) -> Failures:
        """There will be no more workers."""
        self.refusal, self._has_stopped = reason, True
        failures = [failure for link in list(self.links.values()) for failure in self.disconnect(link, {})]
        failures += self.update(None)
        self.room.notify_all()
        return failures

    def abort(self, reason: str) -> Failures:
        """Fails every request at once. Those that are running stay on their links, unheard."""
        heard = [request for request in self.requests.values() if not request.is_unheard]
        for request in heard:
            request.is_unheard = True
            if request.link is None:
                self.retire(request)
        return [(request, Unavailable(reason)) for request in heard]

    # Inside

    def _fill(self) -> None:
        idle = sum(not link.sent for link in self.router.active)
        placed, stuck = [], set()
        for request in self._queue.values() if idle else ():
            if (request.places, request.method) in stuck:
                continue
            if link := self.router.find_idle(request):
                link.send(request)
                placed.append(request)
                if len(placed) == idle:
                    break
            else:
                stuck.add((request.places, request.method))
        for request in placed:
            del self._queue[request.ticket]

    def _look_soon(self, seconds: float = _LOOK_SECONDS) -> None:
        if (soon := time.monotonic() + seconds) < self.next_expiry:
            self.next_expiry = soon
            self._wake()

    def _recall_stranded(self, now: float) -> None:
        """Takes back what waits behind another caller's request, if it has expired or could run elsewhere."""
        active = self.router.active
        free = {link.place for link in active if not link.sent and not link.is_taken()}
        for link in active:
            head = link.head()
            if head and link.is_taken() and (head.expires <= now or not free.isdisjoint(head.places)):
                self._recall(link)

    def _recall(self, link: Link, loose: Request | None = None) -> None:
        self._recalling = link
        unread = link.recall()
        self._put_back([request for request in unread if request is loose or not request.is_direct])
        for request in unread:
            if request.is_direct:  # Its thread is listening on this line, and on no other.
                link.send(request)
        self._recalling = None

    def _mend(self) -> None:
        """Ctrl-C may have stopped this thread half way through moving someone else's request.

        Where it is not known whether a worker got a request, that worker is replaced, and its board tells.
        """
        doubtful, self._recalling = {self._recalling}, None
        for ticket, request in self.requests.items():
            if request.link is None:
                self._queue.setdefault(ticket, request)
            elif self._queue.pop(ticket, None) or ticket not in request.link.sent:
                request.link.sent[ticket] = request
                doubtful.add(request.link)
        for ticket in self._queue.keys() - self.requests.keys():
            del self._queue[ticket]
        self._bytes = sum(request.size for request in self.requests.values())
        for link in filter(None, doubtful):
            self._post(Interrupt(link.worker, 0))

    def _put_back(self, requests: list[Request]) -> None:
        for request in reversed(requests):
            self._unlink(request)
            request.is_direct = False
            if request.is_unheard:
                self.retire(request)
            else:
                self._queue[request.ticket] = request
                self._queue.move_to_end(request.ticket, last=False)

    def _unlink(self, request: Request) -> None:
        if (link := request.link) is not None:
            link.sent.pop(request.ticket, None)
            request.link = None
            if link.verdicts is not None and not link.sent:
                link.close()

    def _replan(self, requests: list[Request]) -> Failures:
        failures: Failures = []
        for request in requests:
            problem = self.router.plan(request)
            if self._has_stopped:
                problem = Problem("Unavailable", str(self.refusal), None)
            if problem is None:
                self._attend_to(request)
            elif self.retire(request):
                failures.append((request, from_problem(problem)))
        return failures

    def _attend_to(self, queued: Request) -> None:
        if queued.expires < self.next_expiry:
            self.next_expiry = queued.expires
            self._wake()
        status = self.router.status
        if status is not None and not queued.places <= status.awake:
            for device in queued.places - status.awake - self._needed:
                self._needed.add(device)
                self._post(Need(device))

    def _too_long(self, request: Request) -> Busy:
        is_loading = not any(link.place in request.places for link in self.router.active)
        why = "no worker had finished loading" if is_loading else "every worker was busy"
        wait = round(request.expires - request.arrived, 6)
        return Busy(
            f"{self._limits.name} did not run the request: {why} for wait={wait:g} s. "
            'Allow more workers or a longer wait, or pass fallback={"busy"} to overflow to the CPU.'
        )
