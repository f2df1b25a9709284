"""The events that a service meets, and what each leads to."""

import itertools
import math
from collections.abc import Container, Mapping
from typing import Any

from oakum.service.protocol import CPU, Plan, Problem, Rules
from oakum.service.scheduling.actions import Action, CloseStream, Emit, Forget, Pass, Recall, Resolve
from oakum.service.scheduling.dispatcher import Dispatcher
from oakum.service.scheduling.pool import Pool
from oakum.service.scheduling.state import Client, Progress, Request, Standing, State, Worker
from oakum.service.scheduling.verdicts import Verdicts
from oakum.service.scheduling.versions import Version, Versions

# For a worker whose context has died to flush its files, and for any worker once the service must close now.
_FLUSH_SECONDS, _HURRIED_SECONDS = 5.0, 2.0
_LEAVING = State.draining, State.exiting
# For a neighbour that has not said how long it will wait.
_LONGEST_DRAIN = 30.0
_MOST_TURNS_LOST = 10


class Scheduler:
    """Each event appends to ``actions``. Call ``tick`` once ``due`` has come, and twice a second anyway."""

    def __init__(
        self, plan: Plan, devices: tuple[str, ...], source: Any, number: int = 1, first_serial: int = 1
    ) -> None:
        self.actions: list[Action] = []
        self.versions = Versions(source, number, plan, devices, self.actions)
        self.dispatcher = Dispatcher(plan, self.versions, self.actions)
        self._serials = itertools.count(first_serial)
        self.is_closing = False
        self.changes = 0
        """It goes up whenever anything but the flow of requests may have changed."""
        self._plan = plan
        self._due = -math.inf
        self._verdicts = Verdicts(plan, self.versions, self.dispatcher, self.actions)
        self._closed = Problem("Unavailable", f"{plan.name} has been closed.")

    @property
    def due(self) -> float:
        return min(self._due, self.dispatcher.due)

    @property
    def is_finished(self) -> bool:
        return self.versions.is_stopped and not self.versions.workers()

    def state(self) -> tuple[str, bool, str | None]:
        """For ``health``: the state, whether the service takes requests, and what is wrong."""
        if self.is_closing:
            return "closed", False, None
        state, is_ok, reason = self.versions.state()
        has_standby = any(pool.having(State.standby) for pool in self.versions.current.primary)
        if is_ok and state != "starting" and self.dispatcher.suspects and not has_standby:
            behind = "Workers are being lost faster than they are replaced, and suspects are waiting."
            return (
                "degraded",
                True,
                reason if any(pool.trouble for pool in self.versions.current.primary) else behind,
            )
        return state, is_ok, reason

    def standing(self, device: str, now: float) -> Standing:
        standing = self.versions.current.pools[device].standing(now)
        is_arriving = self.versions.next or self.versions.has_awaited_loads(device)
        return standing._replace(state="arriving") if is_arriving else standing

    # From neighbours

    def leave_for(self, neighbour: str, device: str, deadline: float, now: float, *, parks: bool) -> None:
        """With ``parks`` only the weights go. What is waiting wakes the pool again, to take its turn."""
        state = self._state_if_movable(device, now)
        if state == "present" or (state == "parked" and not parks):
            self.actions.append(Emit("sleep", device, "neighbour", {"neighbour": neighbour}))
            self.versions.current.pools[device].make_room(now, deadline, keeps_contexts=parks)
            self._settle(now)

    def _state_if_movable(self, device: str, now: float) -> str | None:
        standing = self.standing(device, now)
        return standing.state if self._plan.idle and not (standing.obstacle or self.is_closing) else None

    # From clients

    def submit(self, request: Request, now: float) -> None:
        request.serial = next(self._serials)
        if self.is_closing:
            self.dispatcher.fail(request, self._closed, is_refused=True)
        else:
            self.dispatcher.admit(request, now)

    def cancel(self, request: Request, now: float, *, kills: bool) -> None:
        request.is_heard, request.kills = False, request.kills or kills
        worker = request.worker
        if worker is None:
            self.dispatcher.drop(request)
            for device in self.versions.current.pools:  # It may have held back others.
                self.dispatcher.offer(device, now)
        elif not self._kill_if_interrupted(worker, now):
            if request.is_stream:
                self.actions.append(CloseStream(worker, request))
            # Those that were only sent ahead must not keep an interrupted worker alive.
            self.actions.append(Recall(worker, list(worker.requests) if kills else [request]))
        if kills or self.is_closing or request.is_suspect or (worker and worker.state is State.exiting):
            self._settle(now)

    def leave(self, client: Client, now: float) -> None:
        self.versions.forget(client)
        for request in list(client.waiting):
            self.dispatcher.drop(request)
        for request in list(client.requests.values()):
            if request.id in client.requests:  # It may have gone with an earlier one's worker.
                self.cancel(request, now, kills=False)
        self._settle(now)

    def blocked(self, client: Client, id: int, streams: list[Request], now: float) -> None:
        """The thread that waits for that request, or reload, is the only reader of those paused streams."""
        text = (
            f"This call to {self._plan.name} would wait for ever: it needs a worker that is held by a "
            "stream which only this thread reads. Finish or close the stream first."
        )
        problem, request = Problem("RuntimeError", text), client.requests.get(id)
        if request is None:
            self.versions.refuse_if_held_up((client, id), [each.worker for each in streams], problem)
        elif streams and request.route is not None and self.dispatcher.suspects:
            if not any(pool.isolating for pool in self.versions.current.pools.values()):
                self.dispatcher.stop_isolating()  # They are waiting for a worker that has no stream.
                self._settle(now)
        elif self.dispatcher.can_run_only_after(request, streams):
            self.dispatcher.fail(request, problem)

    def await_ready(self, client: Client, id: int, now: float, *, restarts: bool) -> None:
        if self.is_closing:
            self.actions.append(Resolve(client, id, self._closed, is_refused=not restarts))
        else:
            self.versions.await_ready((client, id), now, restarts=restarts)
            self._settle(now)

    def reload(self, client: Client, id: int, source: Any, now: float) -> None:
        if self.is_closing:
            self.actions.append(Resolve(client, id, self._closed))
        else:
            self.versions.reload((client, id), source, now)
            self._settle(now)

    def close(self, now: float, *, at_once: bool, is_bounded: bool = False) -> None:
        """``is_bounded`` says that another call, ``at_once``, will follow if this takes too long."""
        self.is_closing, self._verdicts.waits_for_readers = True, is_bounded
        self.versions.refuse_waiters(self._closed, now)
        if at_once:
            text = f"{self._plan.name} was closed before the request had finished."
            for request in self.dispatcher.queue:
                self.dispatcher.fail(
                    request, Problem("Unavailable", text), is_refused=not request.has_run_before
                )
            for worker in self.versions.workers():
                if worker.requests:
                    worker.pool.kill(worker, now)
                for request in self.dispatcher.release(worker, list(worker.requests), now):
                    self.dispatcher.fail(request, Problem("WorkerDied", text, worker.device), worker.device)
            self.versions.stop(now)
            for worker in self.versions.workers():
                worker.kill_at = min(worker.kill_at, now + _HURRIED_SECONDS)
        self._settle(now)

    # From workers

    def loaded(
        self, worker: Worker, footprint: int, limit: int | None, methods: dict[str, Rules], now: float
    ) -> None:
        if worker.state is State.loading:
            worker.pool.welcome(worker, footprint, limit, now)
            if not worker.pool.is_fallback:
                worker.pool.version.methods = methods
            self._settle(now)

    def parked(self, worker: Worker, now: float) -> None:
        if worker.state is State.parking:
            worker.pool.note_rest(worker, State.parked, 0, now)
            self._settle(now)

    def left(self, worker: Worker, size: int, now: float) -> None:
        if worker.state is State.leaving:
            worker.pool.note_rest(worker, State.away, size, now)
            self._settle(now)

    def returned(self, worker: Worker, now: float) -> None:
        if worker.state is State.loading:
            worker.pool.welcome(worker, 0, None, now)
            self._settle(now)

    def gave_way(self, worker: Worker, now: float) -> None:
        """The contexts leave, and it then waits as any that is away."""
        if worker.state is State.loading:
            worker.pool.note_rest(worker, State.parked, 0, now)
            worker.pool.keeps_contexts = False
            self._settle(now)

    def stepped_aside(self, worker: Worker, now: float) -> None:
        """It goes on to exit. A service that is still arriving leaves too, since it may be in the way."""
        pool, was_loading = worker.pool, worker.state is State.loading
        is_arriving = pool.is_starting or (
            not self.versions.next and self.versions.has_awaited_loads(pool.device)
        )
        pool.write_off(worker, now)
        worker.is_accounted_for, worker.kill_at = True, min(worker.kill_at, now + _HURRIED_SECONDS)
        if was_loading and pool.version is self.versions.next:
            self.versions.make_way(now)
        if was_loading and is_arriving and pool.is_awake:
            pool.make_room(now, now + _LONGEST_DRAIN)
            pool.is_awake = pool.is_starting = True
        self._settle(now)

    def load_failed(
        self, worker: Worker, problem: Problem, now: float, *, lacked_room: bool, may_pass: bool
    ) -> None:
        """The worker goes on to exit."""
        if worker.state is State.loading:
            self._count_failed_load(worker, problem, now, lacked_room=lacked_room, may_pass=may_pass)
            worker.kill_at = min(worker.kill_at, now + _HURRIED_SECONDS)
            self._settle(now)

    def discard(self, worker: Worker, now: float) -> None:
        """It cannot be used, through no fault of ``load``."""
        worker.pool.kill(worker, now)
        self._settle(now)

    def replied(
        self,
        worker: Worker,
        requests: list[Request],
        now: float,
        *,
        diverted: Container[Request] = (),
        gave_way: Container[Request] = (),
        kept: int = 0,
        is_too_large: bool = False,
    ) -> None:
        """Of those that lacked memory, ``diverted`` may go to the CPU, and ``gave_way`` may wait."""
        dispatcher, was_isolating = self.dispatcher, worker.pool.isolating is worker
        answered, moving = [], []
        worker.recalled = 0
        for request in dispatcher.release(worker, requests, now):
            if request in diverted:
                request.device, request.diversion = CPU, (worker.device, "out_of_memory")
                request.has_overflowed = True
                moving.append(request)
            elif request in gave_way and self._postpone(request, worker.pool, now):
                moving.append(request)
            elif request.is_heard:
                del request.client.requests[request.id]
                answered.append(request)
            else:
                dispatcher.drop(request)
        if moving:
            for request in moving:
                request.has_run_before = True
            dispatcher.requeue(moving)
        if kept and worker.state is not State.exiting:
            self.actions.append(Emit("restart", worker.device, "out_of_memory", {"kept": kept}, worker))
            worker.is_kept = False
        if is_leaving := kept or worker.state in _LEAVING:
            worker.pool.retire(worker, now)
        elif is_too_large or self._plan.max_requests:
            is_leaving = worker.pool.count_towards_limits(worker, len(requests), is_too_large)
        if is_leaving or moving or self.is_closing or (was_isolating and not dispatcher.suspects):
            self._settle(now)
        elif dispatcher.queue.length or dispatcher.placement.requests:
            dispatcher.offer(worker.device, now)
        self.actions.append(Pass(worker, answered))  # After the next batch, which the device is waiting for.

    def yielded(self, worker: Worker, request: Request, now: float) -> None:
        """A suspect that has got so far can never run again, so it has no more need to be alone."""
        request.has_yielded = True
        if request.is_suspect:
            request.is_suspect, worker.pool.isolating = False, None
            self._settle(now)

    def recalled(
        self, worker: Worker, requests: list[Request], started: Container[Request], now: float
    ) -> None:
        """Follows a ``Recall``. ``requests`` are those of it that the worker still had."""
        if worker.verdict is not None and len(requests) == len(worker.requests):
            self._verdicts.blame(worker, started, worker.verdict, now)
        else:
            returned = [request for request in requests if request not in started]
            for request in requests:
                request.has_started = request in started
            worker.recalled += len(returned)
            self.dispatcher.requeue(self.dispatcher.release(worker, returned, now))
            if not (self._kill_if_interrupted(worker, now) or returned):
                return
            if worker.state is State.draining:
                worker.pool.retire(worker, now)
        self._settle(now)

    # In these, all but ``started`` have been recalled.

    def faulted(
        self, worker: Worker, problem: Problem, verdict: str, started: Container[Request], now: float
    ) -> None:
        """Its context has died. It flushes its files, and then hangs up."""
        if worker.has_loaded and not worker.is_accounted_for:
            worker.pool.write_off(worker, now)
            worker.kill_at = min(worker.kill_at, now + _FLUSH_SECONDS)
            self._verdicts.report(worker, problem, started, {"error": verdict})
            self._verdicts.blame(worker, started, problem, now)
            self._settle(now)

    def hung_up(self, worker: Worker, started: Container[Request], now: float) -> None:
        """It is dying, which takes the driver a while. Only its guilty request waits to hear how."""
        worker.pool.kill(worker, now, is_accounted_for=False)
        self._verdicts.save(worker, started, "WorkerDied", now)
        self._settle(now)

    def exited(
        self, worker: Worker, problem: Problem, ending: str, started: Container[Request], now: float
    ) -> None:
        """``problem`` is what to report, if its end is news."""
        was_expected = worker.is_accounted_for
        worker.pool.write_off(worker, now)
        if not worker.has_loaded and not was_expected:
            self._count_failed_load(worker, problem, now, lacked_room=False, may_pass=True)
        elif not was_expected:
            self._verdicts.report(worker, problem, started, {"ending": ending})
        if worker.requests:
            self._verdicts.blame(worker, started, problem, now)
        worker.pool.remove(worker, now, was_expected=was_expected)
        self.actions.append(Forget(worker))
        if worker.has_loaded and worker.pool.version is not self.versions.current:
            self.versions.current.pools[worker.device].note_room()
        self._settle(now)

    def weights_changed(self, version: Version, device: str, size: int, now: float) -> None:
        version.pools[device].shared_bytes = size
        self._settle(now)

    def importing(self, version: Version, device: str, is_importing: bool, now: float) -> None:
        version.pools[device].is_importing = is_importing
        self._settle(now)

    # From the clock

    def tick(self, now: float, progress: Mapping[Worker, Progress]) -> None:
        """``progress`` is that of each worker which is loading or has requests."""
        due = math.inf
        for worker in self.versions.workers():
            if now >= worker.kill_at:
                worker.pool.kill(worker, now)
            if worker not in progress:  # Perhaps it has been given a request in this very loop.
                continue
            if worker.state is State.loading:
                due = min(due, self._check_load(worker, progress[worker], now))
            elif worker.requests:
                due = min(due, self._verdicts.check(worker, progress[worker], now))
        self._due = due
        self._settle(now)

    def _check_load(self, worker: Worker, progress: Progress, now: float) -> float:
        seconds = self._plan.load_timeout or math.inf
        if now < worker.since + seconds:
            return worker.since + seconds
        text = f"it was still loading after load_timeout={seconds:g} s.{progress.stderr}"
        worker.pool.kill(worker, now)
        self._count_failed_load(
            worker, Problem("Unavailable", text, worker.device), now, lacked_room=False, may_pass=True
        )
        return math.inf

    # What follows

    def _postpone(self, request: Request, pool: Pool, now: float) -> bool:
        """The neighbour waits for this pool's room, so its turn ends here. False if it cannot leave."""
        may_wait = request.is_heard and request.turns_lost < _MOST_TURNS_LOST
        if not (may_wait and self._state_if_movable(pool.device, now)):
            return False
        request.turns_lost += 1
        self.actions.append(Emit("retry", pool.device, "out_of_memory", {"step": "next_turn"}))
        is_current = pool.version is self.versions.current
        if is_current and self.versions.next:
            self.versions.make_way(now)
        elif is_current and not pool.is_vacating:
            self.actions.append(Emit("sleep", pool.device, "neighbour"))
            pool.make_room(now, now + _LONGEST_DRAIN, keeps_contexts=pool.shared_bytes > 0)
        return True

    def _kill_if_interrupted(self, worker: Worker, now: float) -> bool:
        requests = list(worker.requests)
        if worker.state is State.exiting or any(each.is_heard for each in requests):
            return False
        if is_interrupted := any(each.kills for each in requests):
            self.actions.append(Emit("restart", worker.device, "interrupted", worker=worker))
            worker.pool.kill(worker, now)
            for request in self.dispatcher.release(worker, requests, now):
                self.dispatcher.drop(request)
        return is_interrupted

    def _count_failed_load(
        self, worker: Worker, problem: Problem, now: float, *, lacked_room: bool, may_pass: bool
    ) -> None:
        pool = worker.pool
        pool.write_off(worker, now)
        worker.is_accounted_for = True
        if pool.version is self.versions.next:
            self.versions.next_failed(problem, now, lacked_room=lacked_room)
        elif pool.version is self.versions.current and pool.is_awake:
            pool.load_failed(worker, problem, now, lacked_room=lacked_room, may_pass=may_pass)

    def _settle(self, now: float) -> None:
        """Requests may wake a pool, and a pool's changes may move requests."""
        self.changes += 1
        versions, dispatcher = self.versions, self.dispatcher
        for _ in range(2):
            if self.is_closing and not dispatcher.queue.length:
                self._stop_if_drained(now)
            due = versions.tend(now)
            dispatcher.reconsider(now)
        workers = versions.workers()
        sent = [request for worker in workers for request in worker.requests]
        times = [*(each.sent_at + (each.timeout or 0) for each in sent), *(each.expires for each in sent)]
        later = (each for each in times if each > now)
        self._due = min(
            due, self._due if self._due > now else math.inf, *later, *(each.kill_at for each in workers)
        )

    def _stop_if_drained(self, now: float) -> None:
        busy = [worker for worker in self.versions.workers() if worker.requests]
        is_awaited = any(request.is_heard for worker in busy for request in worker.requests)
        if not (self.versions.is_stopped or is_awaited):
            self.versions.stop(now)
            for worker in busy:  # Nobody is waiting for what they run.
                worker.kill_at = min(worker.kill_at, now + _HURRIED_SECONDS)
