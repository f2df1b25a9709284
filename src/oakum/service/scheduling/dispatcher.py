"""Takes requests from their arrival to their end: admits them, queues them, and gives each to a worker."""

import math

from oakum.service.protocol import CPU, Plan, Problem
from oakum.service.scheduling.actions import Action, Drop, Emit, Fail, Recall, Send
from oakum.service.scheduling.placement import Placement, load_of
from oakum.service.scheduling.pool import Pool
from oakum.service.scheduling.queue import Queue, Route
from oakum.service.scheduling.routing import Router, outlook
from oakum.service.scheduling.state import Request, State, Worker
from oakum.service.scheduling.versions import Versions


class Dispatcher:
    """After each method, no request waits while a worker that could take it is idle."""

    def __init__(self, plan: Plan, versions: Versions, out: list[Action]) -> None:
        self.queue = Queue(plan.queue, plan.queue_bytes)
        self.placement = Placement(plan)
        self.due = math.inf
        """No request's ``wait`` or ``timeout`` ends sooner."""
        self._plan, self._versions, self._out = plan, versions, out
        self._router = Router(versions.current, plan.rules)

    @property
    def suspects(self) -> bool:
        """Whether any is waiting."""
        return any(route.is_for_suspects for route in self.queue.routes)

    def admit(self, request: Request, now: float) -> None:
        request.client.requests[request.id] = request
        if request.timeout is None:
            request.timeout = self._plan.timeout or math.inf
        route = self._router.route(request)
        if worker := self._find_worker(route, request, now):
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
            if excess.priority < request.priority:
                text = (
                    f"{self._plan.name} dropped the request for one of higher priority: the queue was full."
                )
            self.fail(excess, Problem("Busy", text), is_refused=True)
        self._enqueue(request, route)
        if self.placement.requests > self.placement.lanes:
            self._make_way(request, route)

    def requeue(self, requests: list[Request]) -> None:
        """For those that a worker has given up. They go first, even past the queue's bounds.

        Call ``offer`` or ``reconsider`` afterwards.
        """
        for request in reversed(requests):
            if request.is_heard:
                self._enqueue(request, self._router.route(request), first=True)
            else:
                self.drop(request)

    def release(self, worker: Worker, requests: list[Request], now: float) -> list[Request]:
        """Takes them from the worker. Call ``offer`` once they have been dealt with."""
        for request in requests:
            self.placement.remove(worker, request)
            worker.used_at = worker.pool.used_at = now
        if not worker.requests:
            worker.recalled = 0
        return requests

    def offer(self, device: str, now: float) -> None:
        """Gives the device's workers what they can take."""
        pools = self._versions.current.pools
        pool, was_isolating = pools[device], pools[device].isolating
        while self.queue.routes and self._send_next(pool, now):
            pass
        if pool.isolating and not was_isolating:  # Other devices may have been running dry for that suspect.
            for other in pools:
                self.offer(other, now)
        if self.placement.requests > self.placement.lanes:
            self._rebalance(pool, now)

    def reconsider(self, now: float) -> None:
        """After any change to the workers."""
        version = self._versions.current
        if outlook(version) != self._router.outlook:
            self._router = Router(version, self._plan.rules)
            for request in self.queue:
                self.queue.remove(request)
                self._enqueue(request, self._router.route(request))
        # Or what has been recalled for an idle worker would go back to a busy one.
        for pool in sorted(version.pools.values(), key=lambda pool: (pool.is_fallback, not _has_idle(pool))):
            self.offer(pool.device, now)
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

    def stop_isolating(self, explained: Worker | None = None) -> None:
        """The suspects that are waiting run as any request does, but for the last time.

        If the loss of a worker has been ``explained``, only its suspects do, and they are cleared.
        """
        chosen = [each for each in self.queue if each.is_suspect and explained in (None, each.lost_with)]
        for request in chosen:
            self.queue.remove(request)
            request.is_suspect, request.lost_with = False, None if explained else request.lost_with
        self.requeue(chosen)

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
            lanes = sum(stream.worker in pool.serving for stream in streams)
            slots = sum(bool(cap and each.lane and each.lane.slot == (device, cap.group)) for each in streams)
            is_in_the_way = self._versions.is_making_way and any(
                stream.worker in pool.workers for stream in streams
            )
            has_lane = lanes < pool.size * self._plan.concurrency
            if has_lane and (cap is None or slots < cap.count) and not is_in_the_way:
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
        request.expires = _expiry(request, route)
        self.queue.add(request, route, first=first)
        self.due = min(self.due, request.expires)
        pools = self._versions.current.pools
        if not self._versions.is_making_way and not all(pools[device].is_awake for device in route.devices):
            self.due = -math.inf

    def _find_worker(self, route: Route, request: Request, now: float) -> Worker | None:
        """For a new request."""
        pools, found = self._versions.current.pools, None
        may_join = False
        if route.rules.batch:
            request.expires = _expiry(request, route)
            may_join = now < request.expires + route.rules.max_wait
        for device in route.devices:
            pool = pools[device]
            if self.queue.routes and (waiting := self.queue.in_turn(device)):
                if waiting[0].priority >= request.priority and _must_drain(pool, waiting[0]):
                    continue
                may_join = may_join and not any(
                    each.route is route or self.placement.waits_for_a_lane(pool, each)
                    for each in waiting
                    if each.priority >= request.priority
                )
            worker = self.placement.find(pool, route, request, may_join=may_join)
            if worker and (found is None or load_of(worker) < load_of(found)):
                found = worker
        return found

    def _send_next(self, pool: Pool, now: float) -> bool:
        is_open = True
        for request in self.queue.in_turn(pool.device):
            route = request.route
            # One that has overflowed is for whichever device is free first.
            may_join = is_open and now < request.expires and (pool.device == CPU or not route.diversion)
            if worker := self.placement.find(pool, route, request, may_join=may_join):
                self._send_from_queue(worker, route, now)
                return True
            if _must_drain(pool, request):
                break
            is_open = is_open and not self.placement.waits_for_a_lane(pool, request)
        return False

    def _send_from_queue(self, worker: Worker, route: Route, now: float) -> None:
        """A worker that starts on a batched method takes a whole batch."""
        request = route.head()
        opens_lane = not route.is_for_suspects and request.method not in worker.lanes
        for _ in range((opens_lane and route.rules.batch) or 1):
            self.queue.take(request)
            self._send(worker, request, route, now)
            if not (route.clients and route.rules.batch and opens_lane):
                break
            if not self.placement.has_room(worker, route, request := route.head()):
                break

    def _make_way(self, request: Request, route: Route) -> None:
        """Recalls what has a lower priority and was only sent ahead, so that its lane comes free."""
        for worker in (
            each for device in route.devices for each in self._versions.current.pools[device].workers
        ):
            if any(lane.count > 1 and lane.lowest < request.priority for lane in worker.lanes.values()):
                lower = [
                    each
                    for each in worker.requests
                    if each.priority < request.priority and not each.has_started
                ]
                if lower and worker.state is State.active:
                    self._out.append(Recall(worker, lower))

    def _rebalance(self, pool: Pool, now: float) -> None:
        """Nothing waits at a busy worker while another has no work. Each keeps its oldest request."""
        if not _has_idle(pool):
            return
        busy = (worker for each in self._versions.current.pools.values() for worker in each.workers)
        for worker in sorted(busy, key=load_of, reverse=True):
            movable = [each for each in list(worker.requests)[1:] if self._may_move(each, pool.device, now)]
            if movable and worker.state is not State.exiting:
                self._out.append(Recall(worker, movable))
                return

    def _may_move(self, request: Request, device: str, now: float) -> bool:
        route = self._router.route(request)
        return (
            not request.has_started
            and now > max(request.sent_at, request.arrived + route.rules.max_wait)
            and device in route.devices
            and self.placement.has_slot(route, device)
        )

    def _send(self, worker: Worker, request: Request, route: Route, now: float) -> None:
        self.placement.add(worker, route, request)
        request.sent_at, request.rules = now, route.rules
        request.expires += route.rules.max_wait  # A worker that is filling a batch is not busy.
        if request.expires <= now or len(worker.requests) == 1 or not route.rules.batch:  # Its wait is over.
            request.expires = math.inf
        if worker.device == CPU and (diversion := request.diversion or route.diversion):
            request.diversion = None
            self._out.append(Emit("fallback", *diversion, request=request))
        assert request.timeout is not None
        if now + request.timeout < self.due or request.expires < self.due:
            self.due = min(now + request.timeout, request.expires)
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


def _expiry(request: Request, route: Route) -> float:
    wait = route.rules.wait if request.wait is None else request.wait
    # A GPU that is only starting is not busy.
    is_early = wait == 0 and route.is_starting and "busy" in route.rules.fallback
    is_patient = wait is None or request.has_overflowed or request.has_run_before or is_early
    return math.inf if is_patient else request.arrived + (wait or 0)


def _has_idle(pool: Pool) -> bool:
    return any(worker.state is State.active and not worker.requests for worker in pool.workers)


def _must_drain(pool: Pool, waiting: Request) -> bool:
    """Whether workers must run dry for a suspect, because no new one is on its way to take it."""
    if not waiting.is_suspect or pool.isolating is not None:
        return False
    return pool.is_complete or pool.trouble is not None
