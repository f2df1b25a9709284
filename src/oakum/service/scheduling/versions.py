"""The version that serves, the one that a reload is loading, and older ones that finish their requests."""

import math
from collections.abc import Iterator
from typing import Any

from oakum.service.protocol import CPU, Plan, Problem, Rules
from oakum.service.scheduling.actions import Action, Emit, Promote, Resolve, Retire
from oakum.service.scheduling.pool import Pool
from oakum.service.scheduling.state import Client, State, Worker

# A process that is stuck in the driver can outlast SIGKILL. Others wait only so long for its memory.
LONGEST_DEATH = 30.0

_Waiter = tuple[Client, int]


class Version:
    def __init__(
        self, source: Any, number: int, plan: Plan, devices: tuple[str, ...], out: list[Action]
    ) -> None:
        self.source, self.number = source, number
        """``source`` is the supervisor's."""
        self.methods: dict[str, Rules] = {}
        self.pools = {
            device: Pool(self, device, plan, out, is_fallback=device not in devices)
            for device in (*devices, CPU)
        }
        self.primary = [self.pools[device] for device in devices]

    @property
    def workers(self) -> list[Worker]:
        return [worker for pool in self.pools.values() for worker in pool.workers]


class Versions:
    def __init__(
        self, source: Any, number: int, plan: Plan, devices: tuple[str, ...], out: list[Action]
    ) -> None:
        self._plan, self._devices, self._out = plan, devices, out
        self.current = Version(source, number, plan, devices, out)
        self.next: Version | None = None
        self.is_making_way = False
        """The current version sleeps so that the next can load."""
        self.is_stopped = False
        self._old: list[Version] = []
        self._awaiting_ready: list[_Waiter] = []
        self._awaiting_next: list[_Waiter] = []

    def __iter__(self) -> Iterator[Version]:
        return iter(
            [*self._old, self.current, *filter(None, [self.next])] if not self.is_stopped else self._old
        )

    def workers(self) -> list[Worker]:
        return [worker for version in self for worker in version.workers]

    def wake(self, device: str) -> None:
        if not self.is_stopped and (not self.is_making_way or self.current.pools[device].is_fallback):
            self.current.pools[device].wake()

    def has_awaited_loads(self, device: str) -> bool:
        """Whether ``wait_ready`` is waiting for loads, which leaving the device would undo."""
        return bool(self._awaiting_ready and self.current.pools[device].having(State.loading))

    def await_ready(self, waiter: _Waiter, now: float, *, restarts: bool) -> None:
        self._awaiting_ready.append(waiter)
        for pool in self.current.pools.values() if restarts else ():
            pool.restart(now)
        for device in self._devices:
            self.wake(device)

    def forget(self, client: Client, id: int | None = None) -> None:
        """Nobody is waiting any longer, but what was asked for goes on."""
        for waiters in (self._awaiting_ready, self._awaiting_next):
            waiters[:] = [each for each in waiters if each[0] is not client or id not in (None, each[1])]

    def reload(self, waiter: _Waiter, source: Any, now: float) -> None:
        """A reload that is under way gives place to this one, whose outcome its callers get."""
        if self.next is not None:
            self._discard(self.next, now)
        self.next = Version(source, self.current.number + 1, self._plan, self._devices, self._out)
        for pool in self.next.primary:
            pool.spares = 0  # They load once the old version has left room.
        for pool in self.current.primary:
            pool.keeps_contexts = False  # No neighbour can ask for their room during the reload.
        self._awaiting_next.append(waiter)
        if self._plan.is_limited:  # The current workers may use the whole limit at any moment.
            self.make_way(now)

    def make_way(self, now: float) -> None:
        self.is_making_way = True
        for pool in self.current.primary:
            if pool.is_awake:
                self._out.append(Emit("sleep", pool.device, "reload"))
                pool.sleep(now)

    def next_failed(self, problem: Problem, now: float, *, lacked_room: bool) -> None:
        assert self.next is not None
        others = [version for version in self if version is not self.next]
        if lacked_room and any(pool.on_device for version in others for pool in version.primary):
            self.make_way(now)
            return
        error = problem.text.partition("\n")[0]
        self._out.append(Emit("reload", problem.device, "load_failed", {"error": error}))
        text = (
            f"The next version of {self._plan.name} failed to load on {problem.device}, so version "
            f"{self.current.number} goes on: {problem.text}"
        )
        self._resolve(self._awaiting_next, Problem("Unavailable", text, problem.device, problem.cause))
        self._discard(self.next, now)
        self.next, was_making_way, self.is_making_way = None, self.is_making_way, False
        for device in self._devices if was_making_way else ():
            self.wake(device)

    def refuse_if_held_up(self, waiter: _Waiter, workers: list[Worker | None], problem: Problem) -> None:
        """Those workers stay until the waiter has its answer. The reload goes on once they have left."""
        is_held_up = self.is_making_way and any(each and not each.pool.is_fallback for each in workers)
        if is_held_up and waiter in self._awaiting_next + self._awaiting_ready:
            self.forget(*waiter)
            self._resolve([waiter], problem)

    def refuse_waiters(self, problem: Problem, now: float) -> None:
        """The service is closing, so no other version will come."""
        self._resolve(self._awaiting_ready, problem)
        self._resolve(self._awaiting_next, problem)
        if self.next is not None:
            self._discard(self.next, now)
        self.next, self.is_making_way = None, False

    def stop(self, now: float) -> None:
        if not self.is_stopped:
            self._discard(self.current, now)
            self.is_stopped = True

    def tend(self, now: float) -> float:
        """Returns when it next has something to do."""
        if self.next and all(
            len(pool.having(State.active, State.standby)) >= pool.size for pool in self.next.primary
        ):
            self._promote(self.next, now)
        for device in self._devices if self._awaiting_ready else ():  # It may have left for a neighbour.
            self.wake(device)
        if any(worker.limit_passed for worker in self.current.workers):
            self._answer_waiters()  # Under load it may be complete only until the recycling below.
        due = math.inf
        for version in self:
            for device, pool in version.pools.items():
                is_current = version is self.current and not self.is_stopped
                may_start = is_current or (version is self.next and not self._is_in_the_way(device))
                may_sleep = is_current and not self._awaiting_ready
                if is_current and not self.is_making_way:
                    due = min(due, pool.stay_if_overdue(now))
                due = min(due, pool.tend(now, may_start=may_start, may_sleep=may_sleep))
        if self.next and (trouble := next(filter(None, (pool.trouble for pool in self.next.primary)), None)):
            self.next_failed(trouble, now, lacked_room=False)
            return now
        for version in [version for version in self._old if not version.workers]:
            self._old.remove(version)
            self._out.append(Retire(version))
        self._post_notices(now)
        self._answer_waiters()
        return due

    def _is_in_the_way(self, device: str) -> bool:
        others = (version for version in self if version is not self.next)
        return self.is_making_way and any(version.pools[device].on_device for version in others)

    def _promote(self, version: Version, now: float) -> None:
        self._discard(self.current, now)
        self.current, self.next, self.is_making_way = version, None, False
        for pool in version.primary:
            pool.spares = self._plan.standby
        self._out += [Promote(version), Emit("reload", None, "loaded", {"version": version.number})]
        self._resolve(self._awaiting_next, None)

    def _discard(self, version: Version, now: float) -> None:
        self._old.append(version)
        for pool in version.pools.values():
            pool.sleep(now, parks=False)

    def _post_notices(self, now: float) -> None:
        for device in self.current.pools:
            pools = [version.pools[device] for version in self]
            workers = [worker for pool in pools for worker in pool.workers]
            must_wait = any(
                worker.state is State.exiting and now < worker.killed_at + LONGEST_DEATH for worker in workers
            )
            is_unsettled = must_wait or any(worker.state is State.loading for worker in workers)
            for pool in pools:
                pool.post_notices(must_wait=must_wait, is_unsettled=is_unsettled)

    def _answer_waiters(self) -> None:
        pools = self.current.primary
        trouble = next(filter(None, (pool.trouble for pool in pools)), None)
        if trouble or self.is_settled:
            self._resolve(self._awaiting_ready, trouble)
        for pool in pools:
            if pool.trouble and pool.is_complete:  # A restart has failed, and the old workers go on.
                pool.forget_failures()

    @property
    def is_settled(self) -> bool:
        return all(pool.is_settled for pool in self.current.primary)

    def _resolve(self, waiters: list[_Waiter], problem: Problem | None) -> None:
        self._out += [Resolve(client, id, problem) for client, id in waiters]
        waiters.clear()

    def state(self) -> tuple[str, bool, str | None]:
        pools, rules = self.current.primary, (self._plan.rules, *self.current.methods.values())
        awake = [pool for pool in pools if pool.is_awake]
        if self.is_making_way or (awake and all(pool.is_starting and not pool.trouble for pool in awake)):
            return "starting", any(pool.has_loaded for pool in pools), None
        if not awake:
            return "asleep" if all(pool.is_asleep for pool in pools) else "ready", True, None
        reasons = [pool.trouble.text.partition("\n")[0] for pool in awake if pool.trouble]
        if all(pool.is_down for pool in pools):
            falls_back = any(each.fallback for each in rules) and not self.current.pools[CPU].is_down
            return "degraded" if falls_back else "failed", falls_back, reasons[0]
        short = (pool.device for pool in awake if not (pool.is_starting or pool.serving))
        reasons += [f"The last worker on {device} has been lost, and another is loading." for device in short]
        return ("degraded", True, reasons[0]) if reasons else ("ready", True, None)
