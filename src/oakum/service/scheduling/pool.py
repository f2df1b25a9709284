"""One version's workers on one device: keeping their numbers up, replacing them, and letting them sleep."""

import math
from typing import Any

from oakum.core.sizes import format_size
from oakum.service.protocol import CPU, HEAD_START, Plan, Problem
from oakum.service.scheduling.actions import (
    Action,
    Emit,
    Kill,
    Leave,
    Notify,
    Park,
    Recall,
    Return,
    Start,
    Stop,
    Vacate,
)
from oakum.service.scheduling.budget import Budget
from oakum.service.scheduling.state import Notice, Request, Standing, State, Worker

LOAD_ATTEMPTS = 3
#: For a worker that has nothing left to do but exit.
EXIT_SECONDS = 10.0

# The delay after each failed load. The last one repeats.
_BACKOFF = (0.1, 0.2, 2.0, 4.0, 8.0, 15.0, 30.0)
# A request that has woken the pool gets this long to arrive, however short `idle` is.
_WAKING_GRACE = 1.0
# Where workers must be stopped before they are replaced, one long request holds up the others only so long.
_TURN_SECONDS = 1.0
_UNMAPPED = State.parked, State.leaving, State.away


class Pool:
    def __init__(
        self, version: Any, device: str, plan: Plan, out: list[Action], *, is_fallback: bool
    ) -> None:
        self.version, self.device, self.is_fallback = version, device, is_fallback
        self._plan, self._out = plan, out
        self.size = plan.cpu_workers if is_fallback else plan.workers
        self.spares = 0 if is_fallback else plan.standby
        self.workers: list[Worker] = []
        self.isolating: Worker | None = None
        """The one that is running a suspect."""
        self.is_awake = not is_fallback
        self.is_asleep = False
        """Since it was last awake, all of its workers have been parked or gone."""
        self.is_vacating = False
        """Its workers are to give up the weights after their requests, even if it has been woken since."""
        self.keeps_contexts = False
        """Its workers stay parked, since the room of its weights is all that a neighbour has needed."""
        self.is_starting = True
        """No worker has been ready since it was made or woken."""
        self.is_importing = False
        self.has_loaded = False
        self.trouble: Problem | None = None
        """Set once loading has failed ``LOAD_ATTEMPTS`` times running."""
        self.shared_bytes = 0
        self.limit: int | None = None
        """In bytes, from when a worker first loads."""
        self.used_at = 0.0
        self._is_limited = plan.is_limited and not is_fallback
        self._is_cramped = False
        """A restart has found no room for one more worker."""
        self._budget: Budget | None = None
        self._failures = self._early_deaths = 0
        self._may_pass, self._lacks_room = True, False
        self._start_at = self._retry_at = self._ready_at = self._grace = 0.0
        self._is_outage_reported = self._must_park = False
        self._sleeps_for, self._arrived_at = "idle", 0.0
        self._stay_at = math.inf
        self._overlong: set[Request] = set()
        """Those that have kept it from leaving for as long as a neighbour waits."""

    def having(self, *states: State) -> list[Worker]:
        return [worker for worker in self.workers if worker.state in states]

    @property
    def on_device(self) -> list[Worker]:
        return [worker for worker in self.workers if worker.state is not State.away]

    @property
    def is_tight(self) -> bool:
        """Whether there is no room for more workers than it should have."""
        return self._is_limited or self._is_cramped

    @property
    def serving(self) -> list[Worker]:
        """Those in a worker's place. Where room is tight, one that drains keeps its place and its memory."""
        return self.having(State.active, State.draining) if self.is_tight else self.having(State.active)

    @property
    def is_complete(self) -> bool:
        return len(self.serving) + len(self.having(State.standby)) >= self.size + self.spares

    @property
    def is_settled(self) -> bool:
        """A stream may be paused for good, even by the thread that waits for this, so it does not count."""
        is_changing = any(
            worker.is_stale and not (worker.state is State.draining and _streams(worker))
            for worker in self.workers
        )
        return self.is_complete and not is_changing and not self.is_importing

    @property
    def is_down(self) -> bool:
        return self.trouble is not None and not self.serving

    def standing(self, now: float) -> Standing:
        busy = [worker for worker in self.workers if worker.requests]
        state = "arriving" if self.is_starting and not self.trouble else "present"
        if self.is_vacating or self.having(State.parking, State.leaving):
            state = "leaving"
        elif not self.is_awake:
            state = "parked" if self.having(State.parked) else "away"
        obstacle = "it has a stream open" if any(map(_streams, busy)) else ""
        if any(not self._overlong.isdisjoint(worker.requests) for worker in busy):
            obstacle = obstacle or "it is running a long request"
        return Standing(state, self._arrived_at, now if busy else max(self.used_at, self._ready_at), obstacle)

    # What happens to it

    def wake(self) -> None:
        if not self.is_awake:
            self.is_awake = self.is_starting = True
            self.used_at, self._grace = 0.0, _WAKING_GRACE
            if self.has_loaded:
                self._out.append(Emit("wake", self.device, "request"))

    def sleep(self, now: float, *, parks: bool = True, keeps_for: str | None = None) -> None:
        """Its workers finish what they are running, and then it leaves the device.

        They exit, unless ``keeps_for`` gives the reason of a sleep from which they are to return.
        """
        self._sleeps_for = keeps_for or self._sleeps_for
        self.is_awake = self._is_outage_reported = self.keeps_contexts = False
        self.is_vacating, self._stay_at = True, math.inf
        self._must_park = parks and bool(self.having(State.active, State.standby, State.draining))
        self.forget_failures()
        if not keeps_for:
            self._keep_none(now)
        for worker in self.having(State.loading, State.active, State.standby):
            is_fit = worker.has_loaded and not (worker.is_stale or worker.limit_passed)
            worker.is_kept = is_fit and bool(keeps_for) and self.device != CPU
            self.retire(worker, now)

    def make_room(self, now: float, deadline: float, *, keeps_contexts: bool = False) -> None:
        """It sleeps for a neighbour, who waits until then."""
        self.sleep(now, keeps_for="neighbour")
        self._stay_at, self.keeps_contexts = deadline, keeps_contexts

    def stay_if_overdue(self, now: float) -> float:
        """New requests must not wait behind a long one for a neighbour that has given up."""
        draining = self.having(State.draining)
        if not (self.is_vacating and draining):
            if self._overlong:
                self._overlong &= {each for worker in self.workers for each in worker.requests}
            return math.inf
        if now < self._stay_at:
            return self._stay_at
        self._overlong = {request for worker in draining for request in worker.requests}
        for worker in sorted(draining, key=lambda each: each is self.isolating):
            if worker.is_kept:
                has_place, worker.is_kept = len(self.having(State.active)) < self.size, False
                self._move(worker, State.active if has_place else State.standby, now)
        self.wake()
        self.is_vacating = self._must_park = False
        self.is_starting = not self.serving
        return math.inf

    def _keep_none(self, now: float) -> None:
        for worker in self.workers:
            worker.is_kept = False
        for worker in self.having(State.parking, *_UNMAPPED):
            self.retire(worker, now)

    def note_rest(self, worker: Worker, state: State, size_away: int, now: float) -> None:
        """It is parked, or away."""
        self._move(worker, state, now)
        worker.size_away, worker.kill_at = size_away, math.inf
        worker.is_kept, worker.is_accounted_for = False, True

    def restart(self, now: float) -> None:
        self._keep_none(now)
        if self.is_fallback:  # Nothing waits for these, and they start again when they are next needed.
            self.is_awake = False
        for worker in self.having(State.loading, State.active, State.standby):
            if worker.has_loaded and not worker.is_stale:
                self._out.append(Emit("restart", self.device, "requested", worker=worker))
            worker.is_stale = True
            if self.is_fallback or not worker.has_loaded:
                self.retire(worker, now)
        self.forget_failures()
        self.is_starting = not self.serving
        self._start_at, self._is_outage_reported = 0.0, False

    def retire(self, worker: Worker, now: float) -> None:
        """It exits in good order, or parks if it is kept, once it has finished its requests."""
        if worker.state is State.loading and not worker.has_loaded:
            self.kill(worker, now)
        elif worker.requests:
            self._move(worker, State.draining, now)
        elif worker.state is not State.exiting:
            parks = self._must_park and worker.state not in (State.parking, *_UNMAPPED)
            self._must_park &= not parks
            is_slow = parks or worker.is_kept
            self._move(worker, State.parking if worker.is_kept else State.exiting, now)
            worker.is_accounted_for = True
            worker.kill_at = now + ((self._plan.load_timeout or math.inf) if is_slow else EXIT_SECONDS)
            self._out.append(Park(worker, parks, self._sleeps_for) if worker.is_kept else Stop(worker, parks))

    def count_towards_limits(self, worker: Worker, answered: int, is_too_large: bool) -> bool:
        """Returns whether it has just passed one."""
        before = worker.limit_passed
        worker.answered += answered
        if is_too_large:
            worker.limit_passed = "max_host_memory"
        elif worker.answered >= (self._plan.max_requests or math.inf):
            worker.limit_passed = before or "max_requests"
        return worker.limit_passed != before

    def write_off(self, worker: Worker, now: float) -> None:
        """It is dying, or is about to be killed."""
        if worker.state is not State.exiting:
            self._move(worker, State.exiting, now)

    def kill(self, worker: Worker, now: float, *, is_accounted_for: bool = True) -> None:
        self.write_off(worker, now)
        worker.is_accounted_for |= is_accounted_for
        worker.kill_at = math.inf
        if worker.killed_at == math.inf:
            worker.killed_at = now
            self._out.append(Kill(worker))

    def welcome(self, worker: Worker, footprint: int, limit: int | None, now: float) -> None:
        self._move(worker, State.standby, now)
        worker.has_loaded = self.has_loaded = True
        self._arrived_at = now if self.is_starting else self._arrived_at
        self._ready_at, self.is_starting = now, False
        if self._is_outage_reported:
            self._is_outage_reported = False
            self._out.append(Emit("recovery", self.device, "loaded", worker=worker))
        self.forget_failures()
        if self._budget is None and limit is not None:
            self._budget, self.limit = Budget(limit, footprint), limit

    def load_failed(
        self, worker: Worker, problem: Problem, now: float, *, lacked_room: bool, may_pass: bool
    ) -> None:
        has_old = any(
            each.is_stale or each.state is State.draining for each in self.workers if each is not worker
        )
        if lacked_room and has_old and not self.is_tight:
            self._is_cramped = True
            return
        self._failures = max(self._failures, worker.attempt + 1)
        self._may_pass, self._lacks_room = may_pass, lacked_room
        # A full card is the likeliest trouble to pass, and a neighbour should not keep it long for nothing.
        self._retry_at = now + _BACKOFF[min(self._failures, len(_BACKOFF) - 2 * lacked_room) - 1]
        error = problem.text.partition("\n")[0]
        self._out.append(
            Emit("retry", self.device, "load_failed", {"attempt": self._failures, "error": error})
        )
        if self._failures >= LOAD_ATTEMPTS:
            text = f"{self._plan.name} failed to load on {self.device} {LOAD_ATTEMPTS} times: {problem.text}"
            self._give_up(Problem(problem.kind, text, problem.device, problem.cause))
            if not lacked_room:  # The old workers are better than none.
                for each in self.having(State.active, State.standby):
                    each.is_stale = False

    def remove(self, worker: Worker, now: float, *, was_expected: bool) -> None:
        self.workers.remove(worker)
        # Workers that die by themselves as soon as they have loaded must not be forked in a tight loop.
        if worker.has_loaded and not (was_expected or worker.used_at):
            self._early_deaths += 1
            delay = min(0.01 * (2 ** min(self._early_deaths - 1, 16) - 1), 2.0)
            self._start_at = max(self._start_at, now + delay)
        elif worker.has_loaded:
            self._early_deaths = 0

    def forget_failures(self) -> None:
        self.trouble, self._failures, self._retry_at, self._lacks_room = None, 0, 0.0, False
        for worker in self.workers:
            worker.attempt = 0

    def note_room(self) -> None:
        """Another version's worker has left the device."""
        if self._lacks_room:
            self.forget_failures()

    # What it does about it

    def tend(self, now: float, *, may_start: bool, may_sleep: bool) -> float:
        """Promotes, retires and starts workers. Returns when it next has something to do."""
        due = self._replace_stale(now)
        for worker in [each for each in self.having(State.active, State.standby) if each.limit_passed]:
            self._recycle(worker, now)
        for worker in self.having(State.standby)[: max(0, self.size - len(self.serving))]:
            if now > worker.since + HEAD_START and not any(each.is_stale for each in self.workers):
                self._start_at = max(self._start_at, now + HEAD_START)  # It is taking over, rather than new.
            self._move(worker, State.active, now)
        if may_sleep:
            due = min(due, self._sleep_if_idle(now))
        for worker in [] if self.keeps_contexts else self.having(State.parked):
            self._move(worker, State.leaving, now)
            worker.kill_at = now + (self._plan.load_timeout or math.inf)
            self._out.append(Leave(worker, self._sleeps_for))
        has_settled = self.having(State.parked, State.away) == self.workers
        self.is_asleep = not self.is_awake and (self.is_asleep or has_settled)
        if self.is_vacating and self.having(*_UNMAPPED) == self.workers:
            self._out.append(Vacate(self.version, self.device))
            self.is_vacating, self._budget = False, self._budget if self.workers else None
        if may_start and self.is_awake and not self.is_vacating and not self._bring_back(now):
            due = min(due, self._start_workers(now))
        return due

    def post_notices(self, *, must_wait: bool, is_unsettled: bool) -> None:
        standbys = self.having(State.standby)
        placed = self.serving + standbys + self.having(State.loading)
        for rank, worker in enumerate(placed + ([] if self.is_tight else self.having(State.draining))):
            allowance = 0
            if self._budget is not None:
                share = self._budget.worker_share(self.shared_bytes, self.size, self.spares)
                allowance = share if rank < self.size else self._budget.footprint
            # A promoted standby gets its larger part only once its predecessor has let go of it.
            if must_wait and worker.notice and worker.notice.allowance:
                allowance = min(allowance or worker.notice.allowance, worker.notice.allowance)
            if (notice := Notice(allowance, must_wait, is_unsettled, bool(standbys))) != worker.notice:
                worker.notice = notice
                self._out.append(Notify(worker, notice))

    def _move(self, worker: Worker, state: State, now: float) -> None:
        if worker.state is state:
            return
        if state is State.exiting and worker.has_loaded:
            self.forget_failures()  # The loads that failed may only have lacked the room that it leaves.
        worker.state, worker.since = state, now

    def _replace_stale(self, now: float) -> float:
        """A new worker loads before an old one goes. Where room is tight, it is the other way round."""
        stale = [worker for worker in self.having(State.active, State.standby) if worker.is_stale]
        draining = self.having(State.draining)
        if not stale:
            self._is_cramped &= not self.is_complete or bool(draining)
        elif not self.is_tight:
            if len(self.having(State.active, State.standby)) > self.size + self.spares:
                self.retire(
                    min(stale, key=lambda each: (each.state is State.standby, bool(each.requests))), now
                )
        elif (self.is_complete or self.trouble) and not self.having(State.loading, State.exiting):
            worker = min(stale, key=lambda each: (each.state is State.active, bool(each.requests)))
            is_last = self.having(State.active) == [worker]
            if is_last and not all(map(_streams, draining)):
                return math.inf
            if worker.state is State.active and now < (
                due := max((each.since + _TURN_SECONDS for each in draining), default=now)
            ):
                return due
            self.retire(worker, now)
            return now
        return math.inf

    def _recycle(self, worker: Worker, now: float) -> None:
        """At most one place is left empty. A count of requests is not urgent, so it waits for a standby."""
        others = len(self.having(State.active, State.standby)) - 1
        is_urgent = worker.limit_passed == "max_host_memory"
        may_leave_a_gap = is_urgent or not (self.spares or self.trouble)
        if others >= self.size - may_leave_a_gap:
            details: dict[str, object] = {"requests": worker.answered}
            self._out.append(Emit("restart", self.device, str(worker.limit_passed), details, worker))
            self.retire(worker, now)
            self.is_starting = not others
            if worker.requests:
                self._out.append(Recall(worker, list(worker.requests)))

    def _bring_back(self, now: float) -> bool:
        """One returns first, and makes room for all. True while new workers must wait for that."""
        away = self.having(State.parked, State.away)
        away.sort(key=lambda each: -each.used_at)  # The warmest will serve.
        is_making_room = any(away or each.has_loaded for each in self.having(State.loading))
        if self.having(State.parking, State.leaving) or (self.is_starting and is_making_room):
            return True
        for worker in away[:1] if self.is_starting else away:
            self._move(worker, State.loading, now)
            worker.is_accounted_for = False
            others = sum(each.size_away for each in away[1:]) if self.is_starting else None
            self._out.append(Return(worker, others))
        return self.is_starting and bool(away)

    def _start_workers(self, now: float) -> float:
        loading = self.having(State.loading)
        placed = self.serving + self.having(State.standby) + loading
        has_extra = not self.is_tight and any(worker.is_stale for worker in placed)
        missing = self.size + self.spares + has_extra - len(placed)
        # A failed load is counted, and sets the delay, only once its process has gone.
        is_failing = any(
            not (each.has_loaded or each.is_accounted_for) for each in self.having(State.exiting)
        )
        may_retry = self._may_pass or self.has_loaded or (self._plan.rules.fallback and self.device != CPU)
        if missing <= 0 or is_failing or (self.trouble and not may_retry):
            return math.inf
        if now < (due := max(self._start_at, self._retry_at)):
            return due
        if self._failures or (self._is_limited and self._budget is None):
            missing = 0 if loading else 1
        elif self._budget is not None:
            missing = min(missing, self._budget.places(self.shared_bytes) - len(placed))
            if missing <= 0 and not loading:
                self._give_up(self._too_small(self._budget))
        for _ in range(missing):
            self.workers.append(Worker(self.device, self, now, self._failures))
            self._out.append(Start(self.workers[-1]))
        return math.inf

    def _sleep_if_idle(self, now: float) -> float:
        idle = self._plan.idle
        is_resting = self.having(State.active) if self.is_awake else self.keeps_contexts and self.is_asleep
        if idle is None or not is_resting:
            return math.inf
        if self.having(State.loading) or any(worker.requests for worker in self.workers):
            return now + idle
        quiet_since = max(self.used_at, self._ready_at + (0 if self.used_at else self._grace))
        if now < quiet_since + idle or (self.is_awake and not (self.is_complete or self.trouble)):
            return max(quiet_since + idle, now + 0.01)
        self._out.append(Emit("sleep", self.device, "idle", {"seconds": idle}))
        self.sleep(now, keeps_for="idle")
        return math.inf

    def _give_up(self, problem: Problem) -> None:
        if not self._is_outage_reported:
            self._is_outage_reported = True
            self._out.append(
                Emit("outage", self.device, "load_failed", {"error": problem.text.partition("\n")[0]})
            )
        self.trouble = problem

    def _too_small(self, budget: Budget) -> Problem:
        return Problem(
            "Unavailable",
            f"The limit of {format_size(budget.limit)} on {self.device} has room for "
            f"{budget.places(self.shared_bytes)} of {self._plan.name}'s {self.size + self.spares} workers "
            f"and standbys: each needs {format_size(budget.footprint)}, beside "
            f"{format_size(self.shared_bytes)} of shared weights. Raise limit, lower workers or standby, or "
            "build the model inside shared_weights.",
            self.device,
        )


def _streams(worker: Worker) -> bool:
    return any(request.is_stream for request in worker.requests)
