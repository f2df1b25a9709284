"""The workers and standbys of one device: keeping their numbers up, and letting them sleep."""

import math
import time

from oakum.core.sizes import format_size
from oakum.service import board
from oakum.service.messages import Fork, Plan, Problem, Ready
from oakum.service.supervisor.callers import Callers
from oakum.service.supervisor.limits import Budget
from oakum.service.supervisor.member import ACTIVE, LEAVING, LOADING, STANDBY, Member
from oakum.service.supervisor.nursery import Nursery
from oakum.service.weights.store import Store

LOAD_ATTEMPTS = 3
_FIRST_BACKOFF = 0.1
_LONGEST_BACKOFF = 30.0

# A process that is stuck in the driver can outlast SIGKILL. Its successors wait only so long for its memory.
_LONGEST_HAUNTING = 30.0

# Tearing down a context, and making the next, hold up the driver. A standby's first answer goes first.
HEAD_START = 0.03

# A request that has woken the crew gets this long to arrive, however short `idle` is.
_WAKING_GRACE = 1.0


class Crew:
    def __init__(
        self,
        device: str,
        plan: Plan,
        callers: Callers,
        nursery: Nursery,
        store: Store,
        *,
        is_fallback: bool,
        is_one_of_many: bool,
    ) -> None:
        self._is_one_of_many = is_one_of_many
        self.device, self.is_fallback = device, is_fallback
        self._plan, self._callers, self.nursery, self._store = plan, callers, nursery, store
        self.size = plan.cpu_workers if is_fallback else plan.workers
        self._spares = 0 if is_fallback else plan.standby
        self._is_limited = plan.limited and not is_fallback
        self.members: list[Member] = []
        self.is_awake = not is_fallback
        self.is_starting = True
        """No worker has been ready since it was started, woken or restarted."""
        self.trouble: Problem | None = None
        """Set once loading has failed ``LOAD_ATTEMPTS`` times running."""
        self._has_loaded = False
        self._failures = 0
        self._early_deaths = 0
        self._start_at = self._retry_at = 0.0
        self._is_outage_reported = False
        self._placed: set[Member] = set()
        self._budget: Budget | None = None
        self.limit: int | None = None
        """In bytes, from when a worker first loads."""
        self._is_vacating = False
        self._ready_at = self._used_at = self._grace = 0.0

    def having(self, *roles: str) -> list[Member]:
        return [member for member in self.members if member.role in roles]

    @property
    def serving(self) -> list[Member]:
        """Those in a worker's place. Under a limit, one that lingers keeps its place and its memory."""
        lingering = [member for member in self.members if self._is_limited and member.is_lingering]
        return lingering + self.having(ACTIVE)

    @property
    def is_complete(self) -> bool:
        return len(self.serving) + len(self.having(STANDBY)) >= self.size + self._spares

    @property
    def is_asleep(self) -> bool:
        return not self.is_awake and not self.members

    @property
    def is_down(self) -> bool:
        return self.trouble is not None and not self.serving

    # What happens to it

    def wake(self) -> None:
        if not self.is_awake:
            self.is_awake = self.is_starting = True
            self._used_at, self._grace = 0.0, _WAKING_GRACE
            if self._has_loaded:
                self._callers.emit("wake", self.device, "request")

    def restart(self) -> None:
        for member in self.having(ACTIVE, STANDBY):
            self._callers.emit("restart", self.device, "requested", pid=member.pid)
        self.dismiss_all()
        self._forget_failures()
        self._start_at, self.is_starting, self._is_outage_reported = 0.0, True, False
        self.is_awake = self.is_awake and not self.is_fallback

    def dismiss_all(self) -> None:
        for member in self.having(LOADING):
            member.is_accounted_for = True
            member.kill()
        for member in self.having(ACTIVE, STANDBY):
            member.dismiss()

    def welcome(self, member: Member, ready: Ready) -> None:
        member.role, member.has_loaded = STANDBY, True
        member.since = self._ready_at = time.monotonic()
        if self._is_outage_reported:
            self._is_outage_reported = False
            self._callers.emit("recovery", self.device, "loaded", pid=member.pid)
        self.trouble, self._failures, self._has_loaded, self.is_starting = None, 0, True, False
        if self._budget is None and ready.limit is not None:
            self._budget, self.limit = Budget(ready.limit, ready.footprint), ready.limit

    def load_failed(self, member: Member, problem: Problem) -> None:
        member.is_accounted_for = True
        self._failures = max(self._failures, member.attempt + 1)
        delay = _FIRST_BACKOFF * 2 ** min(self._failures - 1, 16)
        self._retry_at = time.monotonic() + min(delay, _LONGEST_BACKOFF)
        error = problem.text.partition("\n")[0]
        self._callers.emit("retry", self.device, "load_failed", attempt=self._failures, error=error)
        if self._failures >= LOAD_ATTEMPTS:
            text = f"{self._plan.name} failed to load on {self.device} {LOAD_ATTEMPTS} times: {problem.text}"
            self._give_up(problem._replace(text=text))

    def remove(self, member: Member) -> None:
        self.members.remove(member)
        finished = member.board[board.FINISHED] / 1e9
        self._used_at = max(self._used_at, time.monotonic() if member.running else finished)
        # Workers that die by themselves as soon as they have loaded must not be forked in a tight loop.
        if member.has_loaded and not (member.was_dismissed or finished or member.running):
            self._early_deaths += 1
            delay = min(0.01 * (2 ** min(self._early_deaths - 1, 16) - 1), 2.0)
            self._start_at = max(self._start_at, time.monotonic() + delay)
        elif member.has_loaded:
            self._early_deaths = 0

    # What it does about it

    def tend(self, now: float, *, may_sleep: bool) -> float:
        """Promotes, starts and dismisses workers. Returns when it next has something to do."""
        serving, standbys = self.serving, self.having(STANDBY)
        placed = {*serving, *standbys}
        if not self._placed <= placed:  # The loads that failed may only have lacked the room that it leaves.
            self._forget_failures()
        self._placed = placed
        self.is_starting = self.is_starting and not serving
        for member in standbys[: max(0, self.size - len(serving))]:
            member.role = ACTIVE
            if now > member.since + HEAD_START:  # It is taking over, rather than new.
                self._start_at = max(self._start_at, now + HEAD_START)
        due = self._sleep_if_idle(now) if may_sleep else math.inf
        if self._is_vacating and not self.members:
            self._store.vacate(self.device)
            self._is_vacating, self._budget = False, None
        if self.is_awake and not self._is_vacating:
            due = min(due, self._hire(now))
        self._post_notices(now)
        return due

    def _hire(self, now: float) -> float:
        staff = self.serving + self.having(STANDBY, LOADING)
        missing = self.size + self._spares - len(staff)
        draining = [m for m in self.having(LEAVING) if not (m.killed or m.is_lingering)]
        # A failed load is counted, and sets the delay, only once its process has gone.
        failing = [m for m in self.having(LEAVING) if not (m.has_loaded or m.is_accounted_for)]
        may_retry = self._has_loaded or (self._plan.falls_back and self.device != "cpu")
        if missing <= 0 or draining or failing or (self.trouble and not may_retry):
            return math.inf
        if now < (due := max(self._start_at, self._retry_at)):
            return due
        if self._failures or (self._is_limited and self._budget is None):
            missing = 0 if self.having(LOADING) else 1
        elif self._budget is not None:
            shared = self._store.shared_bytes(self.device)
            missing = min(missing, self._budget.places(shared) - len(staff))
            if missing <= 0 and not self.having(LOADING):
                self._give_up(self._too_small(self._budget, shared))
        for _ in range(missing):
            member = Member(self.device, self._failures)
            self.members.append(member)
            self._post_notices(now)
            self._store.attach(member.number, self.device, member.store_socket)
            self.nursery.fork(member, Fork(self.device, self.is_fallback, self._is_one_of_many))
        return math.inf

    def _post_notices(self, now: float) -> None:
        staff = self.serving + self.having(STANDBY) + self.having(LOADING)
        if self._budget is not None:
            share = self._budget.worker_share(self._store.shared_bytes(self.device), self.size, self._spares)
            for rank, member in enumerate(staff):
                member.share = share if rank < self.size or member.role == ACTIVE else self._budget.footprint
        ghosts = [
            member
            for member in self.having(LEAVING)
            if (now < member.killed + _LONGEST_HAUNTING if member.killed else not member.is_lingering)
        ]
        is_unsettled = bool(ghosts or self.having(LOADING))
        for member in self.members:
            if member.role == LEAVING:  # Two that are finishing requests must not wait for each other.
                others = [ghost for ghost in ghosts if ghost is not member]
                is_haunted = any(ghost.number < member.number or not ghost.is_finishing for ghost in others)
            else:  # It may have been promoted just before its predecessor began to linger.
                is_haunted = bool(ghosts) or (member.role == ACTIVE and member in staff[self.size :])
            # A promoted standby gets its larger part only once its predecessor has let go of it.
            if not (is_haunted and member.board[board.ALLOWANCE]):
                member.board[board.ALLOWANCE] = member.share
            member.board[board.UNSETTLED] = is_unsettled
            # A worker that is finishing stops waiting, but never starts to.
            if not (is_haunted and member.role == LEAVING):
                member.board[board.HAUNTED] = is_haunted

    def _sleep_if_idle(self, now: float) -> float:
        idle, active = self._plan.idle, self.having(ACTIVE)
        if idle is None or not active:
            return math.inf
        if self.having(LOADING) or any(member.running for member in self.members):
            return now + idle
        used_at = max(self._used_at, *(member.board[board.FINISHED] / 1e9 for member in self.members))
        quiet_since = max(used_at, self._ready_at + (0 if used_at else self._grace))
        if now < quiet_since + idle or not (self.is_complete or self.trouble):
            return max(quiet_since + idle, now + 0.01)
        self.is_awake, self._is_vacating, self._is_outage_reported = False, True, False
        self._forget_failures()
        self._callers.emit("sleep", self.device, "idle", seconds=idle)
        active[0].dismiss(park=True)
        self.dismiss_all()
        return math.inf

    def _forget_failures(self) -> None:
        self.trouble, self._failures, self._retry_at = None, 0, 0.0
        for member in self.members:
            member.attempt = 0

    def _give_up(self, problem: Problem) -> None:
        if not self._is_outage_reported:
            self._is_outage_reported = True
            self._callers.emit("outage", self.device, "load_failed", error=problem.text.partition("\n")[0])
        self.trouble = problem

    def _too_small(self, budget: Budget, shared: int) -> Problem:
        return Problem(
            "Unavailable",
            f"The limit of {format_size(budget.limit)} on {self.device} has room for "
            f"{budget.places(shared)} of {self._plan.name}'s {self.size + self._spares} workers and "
            f"standbys: each needs {format_size(budget.footprint)}, beside {format_size(shared)} of shared "
            "weights. Raise limit, lower workers or standby, or build the model inside shared_weights.",
            self.device,
        )
