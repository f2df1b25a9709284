"""Takes requests from their arrival to their end: admits them, queues them, and gives each to a worker."""

import itertools
import math
from collections import Counter

from oakum.service.protocol import CPU, Plan, Problem
from oakum.service.scheduling.actions import Action, Drop, Emit, Fail, Send
from oakum.service.scheduling.queue import Queue, Route
from oakum.service.scheduling.routing import Router, outlook
from oakum.service.scheduling.state import Request, State, Worker
from oakum.service.scheduling.versions import Versions


class Dispatcher:
    """After each method, no request waits while a worker that could take it is idle."""

    def __init__(self, plan: Plan, versions: Versions, out: list[Action]) -> None:
        self.queue = Queue(plan.queue, plan.queue_bytes)
        self.running = 0
        self.due = math.inf
        """No request's ``wait`` or ``timeout`` ends sooner."""
        self._plan, self._versions, self._out = plan, versions, out
        self._router = Router(versions.current, plan.rules)
        self._serials = itertools.count(1)
        self._slots: Counter[tuple[str, str]] = Counter()

    def admit(self, request: Request, now: float) -> None:
        request.serial = next(self._serials)
        request.client.requests[request.id] = request
        if request.timeout is None:
            request.timeout = self._plan.timeout or math.inf
        route = self._router.route(request)
        if worker := self._find_worker(route):
            self._send(worker, request, route, now)
            return
        while not route.problem and (why := self.queue.why_full(request.size)):
            excess = self.queue.find_excess(request)
            if excess is None:
                text = (
                    f"{self._plan.name} did not take the request: {why}. Try again later, or use .map(items)."
                )
                self.fail(request, Problem("Busy", text), is_refused=True)
                return
            text = (
                f"{self._plan.name} dropped the request for another client's: the queue was full, and this "
                "client had the most in it. Try again later, or use .map(items)."
            )
            self.fail(excess, Problem("Busy", text), is_refused=True)
        self._enqueue(request, route)

    def requeue(self, request: Request, now: float) -> None:
        """For one that a worker has given up. It goes first, even past the queue's bounds."""
        if not request.is_heard:
            self.drop(request)
            return
        route = self._router.route(request)
        if worker := self._find_worker(route):
            self._send(worker, request, route, now)
        else:
            self._enqueue(request, route, first=True)

    def release(self, worker: Worker, now: float) -> Request:
        """Takes its request from a worker. Call ``offer`` once that has been dealt with."""
        request = worker.request
        assert request is not None
        worker.request = request.worker = None
        worker.used_at = worker.pool.used_at = now
        self.running -= 1
        if worker.state is State.active:
            worker.pool.idle[worker] = None
        if request.slot is not None:
            self._slots[request.slot] -= 1
            request.slot = None
        return request

    def offer(self, device: str, now: float) -> None:
        """Gives the device's idle workers what is waiting."""
        idle = self._versions.current.pools[device].idle
        while idle and self.queue.routes:
            routes = [
                route
                for route in self.queue.routes
                if device in route.devices and self._has_slot(route, device)
            ]
            if (taken := self.queue.take(routes)) is None:
                return
            self._send(next(iter(idle)), *taken, now)

    def reconsider(self, now: float) -> None:
        """After any change to the workers."""
        version = self._versions.current
        if outlook(version) != self._router.outlook:
            self._router = Router(version, self._plan.rules)
            for request in self.queue:
                self.queue.remove(request)
                self._enqueue(request, self._router.route(request))
        for device in version.pools:
            self.offer(device, now)
        while expired := self.queue.take_expired(now):
            request, route = expired
            if "busy" in route.rules.fallback:
                request.has_overflowed = True
                self._enqueue(request, self._router.route(request))
                self.offer(CPU, now)
            else:
                self.fail(request, self._waited_too_long(request, route))
        for route in self.queue.routes:
            for device in route.devices:
                self._versions.wake(device)
        self.due = self.queue.next_expiry()

    def is_wanted(self, device: str) -> bool:
        return any(device in route.devices for route in self.queue.routes)

    def can_run_only_after(self, request: Request, streams: list[Request]) -> bool:
        """Whether a waiting request needs a worker or a slot that one of those streams holds."""
        route = request.route
        if (
            route is None
            or request.expires != math.inf
            or ("busy" in route.rules.fallback and not request.has_overflowed)
        ):
            return False
        for device in route.devices:
            pool, cap = self._versions.current.pools[device], route.cap(device)
            workers = sum(stream.worker in pool.serving for stream in streams)
            slots = sum(cap is not None and stream.slot == (device, cap.group) for stream in streams)
            is_in_the_way = self._versions.is_making_way and any(
                stream.worker in pool.workers for stream in streams
            )
            if workers < pool.size and (cap is None or slots < cap.count) and not is_in_the_way:
                return False
        return True

    # A request ends in one of these, or in `Pass`.

    def fail(
        self, request: Request, problem: Problem, device: str | None = None, *, is_refused: bool = False
    ) -> None:
        if request.is_heard:
            self.forget(request)
            self._out.append(Fail(request, problem, device, is_refused))
        else:
            self.drop(request)

    def drop(self, request: Request) -> None:
        self.forget(request)
        self._out.append(
            Fail(request, request.last_word, request.last_word.device) if request.last_word else Drop(request)
        )

    def forget(self, request: Request) -> None:
        if request.route is not None:
            self.queue.remove(request)
        request.client.requests.pop(request.id, None)

    def _enqueue(self, request: Request, route: Route, *, first: bool = False) -> None:
        if route.problem is not None:
            self.fail(request, route.problem)
            return
        wait = route.rules.wait if request.wait is None else request.wait
        # A GPU that is only starting is not busy.
        is_patient = request.has_overflowed or (
            wait == 0 and route.is_starting and "busy" in route.rules.fallback
        )
        request.expires = math.inf if wait is None or is_patient else request.arrived + wait
        self.queue.add(request, route, first=first)
        self.due = min(self.due, request.expires)
        pools = self._versions.current.pools
        if not self._versions.is_making_way and not all(pools[device].is_awake for device in route.devices):
            self.due = -math.inf

    def _find_worker(self, route: Route) -> Worker | None:
        """The one that has waited longest, and a GPU's before one that only takes the overflow."""
        pools, found = self._versions.current.pools, None
        for device in route.devices:
            if (idle := pools[device].idle) and self._has_slot(route, device):
                worker = next(iter(idle))
                if found is None or (
                    worker.used_at < found.used_at and not (route.diversion and device == CPU)
                ):
                    found = worker
        return found

    def _has_slot(self, route: Route, device: str) -> bool:
        cap = route.cap(device)
        return cap is None or self._slots[device, cap.group] < cap.count

    def _send(self, worker: Worker, request: Request, route: Route, now: float) -> None:
        del worker.pool.idle[worker]
        worker.request, request.worker, request.sent_at = request, worker, now
        self.running += 1
        if cap := route.cap(worker.device):
            request.slot = worker.device, cap.group
            self._slots[request.slot] += 1
        if worker.device == CPU and (diversion := request.diversion or route.diversion):
            request.diversion = None
            self._out.append(Emit("fallback", *diversion, request=request))
        assert request.timeout is not None
        if now + request.timeout < self.due:
            self.due = now + request.timeout
        self._out.append(Send(worker, request))

    def _waited_too_long(self, request: Request, route: Route) -> Problem:
        is_loading = not any(self._versions.current.pools[device].serving for device in route.devices)
        why = "no worker had finished loading" if is_loading else "every worker was busy"
        wait = round(request.expires - request.arrived, 6)
        return Problem(
            "Busy",
            f"{self._plan.name} did not run the request: {why} for wait={wait:g} s. "
            'Allow more workers or a longer wait, or pass fallback={"busy"} to overflow to the CPU.',
        )
