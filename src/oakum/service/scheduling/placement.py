"""Which worker takes a request, and what each worker holds.

A worker has ``concurrency`` lanes. A plain request needs a free one. A request for a batched method may also
join that method's lane, so that the next batch is at the worker when the last one ends. A suspect needs a
worker that has nothing else.
"""

from collections import Counter

from oakum.service.protocol import MOST_AT_ONCE, MOST_SENT, Plan
from oakum.service.scheduling.pool import Pool
from oakum.service.scheduling.queue import Route
from oakum.service.scheduling.state import Lane, Request, State, Worker

_ACTIVE = State.active


class Placement:
    def __init__(self, plan: Plan) -> None:
        self.requests = self.lanes = 0
        """How many are at workers, and how many lanes they take."""
        self._concurrency, self._most_bytes = plan.concurrency, plan.queue_bytes
        self._slots: Counter[tuple[str, str]] = Counter()

    def find(self, pool: Pool, route: Route, request: Request, *, may_join: bool) -> Worker | None:
        """The one with the fewest requests, and of those the one that has waited longest."""
        if route.is_for_suspects:
            return self._find_for_suspect(pool, route)
        found, is_batched, has_slot = None, route.rules.batch, self.has_slot(route, pool.device)
        for worker in pool.workers:
            if worker.state is not _ACTIVE or worker is pool.isolating:
                continue
            if is_batched and request.method in worker.lanes:
                has_thread = (
                    len(worker.requests) < self._concurrency and not worker.lanes[request.method].slot
                )
                fits = (may_join or has_thread) and self.has_room(worker, route, request)
            elif worker.requests:
                fits = has_slot and len(worker.lanes) < self._concurrency and self.requests < MOST_SENT
            else:
                fits = has_slot
            if fits and (found is None or load_of(worker) < load_of(found)):
                found = worker
        return found

    def waits_for_a_lane(self, pool: Pool, request: Request) -> bool:
        """Whether a waiting request may never run while others keep joining a batched method's lane."""
        active, route = pool.having(_ACTIVE), request.route
        if request.is_suspect or any(request.method in worker.lanes for worker in active):
            return False
        if self.has_slot(route, pool.device):
            return True
        slot = pool.device, route.cap(pool.device).group
        return any(
            lane.slot == slot and type(lane.key) is str for each in active for lane in each.lanes.values()
        )

    def has_slot(self, route: Route, device: str) -> bool:
        cap = route.cap(device)
        return cap is None or self._slots[device, cap.group] < cap.count

    def has_room(self, worker: Worker, route: Route, request: Request) -> bool:
        """In the lane of the request's batched method: for a batch on each thread, and for the next."""
        lane = worker.lanes[request.method]
        batches = 2 if lane.slot else self._concurrency + 1
        count, size = lane.count, lane.bytes
        if request.priority > lane.lowest:  # The worker will run it before those.
            rivals = [
                each for each in worker.requests if each.lane is lane and each.priority >= request.priority
            ]
            count, size = len(rivals), sum(each.size for each in rivals)
        return (
            count + worker.recalled < route.rules.batch * batches
            and size + request.size <= self._most_bytes
            and len(worker.requests) < MOST_AT_ONCE
            and self.requests < MOST_SENT
        )

    def add(self, worker: Worker, route: Route, request: Request) -> None:
        key = request.method if route.rules.batch else request
        if (lane := worker.lanes.get(key)) is None:
            cap = route.cap(worker.device)
            lane = worker.lanes[key] = Lane(key, (worker.device, cap.group) if cap else None)
            self.lanes += 1
            if lane.slot is not None:
                self._slots[lane.slot] += 1
            if request.is_suspect:
                worker.pool.isolating = worker
        if request.priority < lane.lowest:
            lane.lowest = request.priority
        lane.count += 1
        lane.bytes += request.size
        worker.requests[request], request.worker, request.lane = None, worker, lane
        self.requests += 1

    def remove(self, worker: Worker, request: Request) -> None:
        lane = request.lane
        assert lane is not None
        del worker.requests[request]
        request.worker, request.lane, request.has_started = None, None, False
        self.requests -= 1
        lane.count -= 1
        lane.bytes -= request.size
        if not lane.count:
            del worker.lanes[lane.key]
            self.lanes -= 1
            if lane.slot is not None:
                self._slots[lane.slot] -= 1
            if request.is_suspect:
                worker.pool.isolating = None

    def _find_for_suspect(self, pool: Pool, route: Route) -> Worker | None:
        """One runs at a time. A standby takes it if it has the memory, so that the workers go on serving."""
        if pool.isolating is not None or not self.has_slot(route, pool.device):
            return None
        standbys = [] if pool.is_tight else pool.having(State.standby)[::-1]  # The first is next to serve.
        return next((each for each in standbys + pool.having(_ACTIVE) if not each.requests), None)


def load_of(worker: Worker) -> tuple[int, float]:
    return len(worker.requests), worker.used_at
