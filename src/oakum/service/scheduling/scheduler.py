"""The events that a service meets, and what each leads to."""

import math
from collections.abc import Mapping
from typing import Any

from oakum.service.protocol import CPU, Plan, Problem, Rules
from oakum.service.scheduling.actions import Action, CloseStream, Emit, Fault, Forget, Pass, Resolve
from oakum.service.scheduling.dispatcher import Dispatcher
from oakum.service.scheduling.state import Client, Progress, Request, State, Worker
from oakum.service.scheduling.versions import LONGEST_DEATH, Version, Versions

NOT_AGAIN = "The request was not run again, and another worker takes the next."

# How long a worker may take to start the request that it was sent: its timeout, within these bounds.
_LEAST_PATIENCE, _MOST_PATIENCE = 3.0, 60.0
# For a worker whose context has died to flush its files, and for any worker once the service must close now.
_FLUSH_SECONDS, _HURRIED_SECONDS = 5.0, 2.0
# A service that closes with no timeout of any kind waits so long for a stream's reader.
_LONGEST_PAUSE = 30.0


class Scheduler:
    """Each event appends to ``actions``. Call ``tick`` once ``due`` has come, and twice a second anyway."""

    def __init__(self, plan: Plan, devices: tuple[str, ...], source: Any, number: int = 1) -> None:
        self.actions: list[Action] = []
        self.versions = Versions(source, number, plan, devices, self.actions)
        self.dispatcher = Dispatcher(plan, self.versions, self.actions)
        self.is_closing = False
        self.changes = 0
        """It goes up whenever anything but the flow of requests may have changed."""
        self._plan = plan
        self._due = -math.inf
        self._waits_for_readers = True
        self._closed = Problem("Unavailable", f"{plan.name} has been closed.")

    @property
    def due(self) -> float:
        return min(self._due, self.dispatcher.due)

    @property
    def is_finished(self) -> bool:
        return self.versions.is_stopped and not self.versions.workers()

    # From clients

    def submit(self, request: Request, now: float) -> None:
        if self.is_closing:
            self.dispatcher.fail(request, self._closed, is_refused=True)
        else:
            self.dispatcher.admit(request, now)

    def cancel(self, request: Request, now: float, *, kills: bool) -> None:
        request.is_heard = False
        worker = request.worker
        if worker is None:
            self.dispatcher.drop(request)
        elif kills and worker.state is not State.exiting:
            self.actions.append(Emit("restart", worker.device, "interrupted", worker=worker))
            worker.pool.kill(worker, now)
            self.dispatcher.drop(self.dispatcher.release(worker, now))
        elif request.is_stream:
            self.actions.append(CloseStream(worker, request))
        if kills or self.is_closing:
            self._settle(now)

    def leave(self, client: Client, now: float) -> None:
        self.versions.forget(client)
        for request in list(client.waiting):
            self.dispatcher.drop(request)
        for request in list(client.requests.values()):
            self.cancel(request, now, kills=False)
        self._settle(now)

    def blocked(self, client: Client, id: int, streams: list[Request]) -> None:
        """The thread that waits for that request, or reload, is the only reader of those paused streams."""
        text = (
            f"This call to {self._plan.name} would wait for ever: it needs a worker that is held by a "
            "stream which only this thread reads. Finish or close the stream first."
        )
        problem, request = Problem("RuntimeError", text), client.requests.get(id)
        if request is None:
            self.versions.refuse_if_held_up((client, id), [each.worker for each in streams], problem)
        elif self.dispatcher.can_run_only_after(request, streams):
            self.dispatcher.fail(request, problem)

    def await_ready(self, client: Client, id: int, now: float, *, restarts: bool) -> None:
        if self.is_closing:
            self.actions.append(Resolve(client, id, self._closed))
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
        self.is_closing, self._waits_for_readers = True, is_bounded
        self.versions.refuse_waiters(self._closed, now)
        if at_once:
            text = f"{self._plan.name} was closed before the request had finished."
            for request in self.dispatcher.queue:
                self.dispatcher.fail(request, Problem("Unavailable", text), is_refused=True)
            for worker in self.versions.workers():
                if worker.request is not None:
                    worker.pool.kill(worker, now)
                    request = self.dispatcher.release(worker, now)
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

    def replied(self, worker: Worker, now: float, *, diverts: bool = False, kept: int = 0) -> None:
        """``diverts`` says that it ran out of memory, and may go to the CPU."""
        if worker.request is None:
            return
        dispatcher = self.dispatcher
        request = dispatcher.release(worker, now)
        is_leaving = kept or worker.state is not State.active
        if kept and worker.state is not State.exiting:
            self.actions.append(Emit("restart", worker.device, "out_of_memory", {"kept": kept}, worker))
        if is_leaving:
            worker.pool.retire(worker, now)
        if diverts:
            request.device, request.diversion, request.has_overflowed = (
                CPU,
                (worker.device, "out_of_memory"),
                True,
            )
            dispatcher.requeue(request, now)
        elif request.is_heard:
            del request.client.requests[request.id]
            self.actions.append(Pass(worker, request))
        else:
            dispatcher.drop(request)
        if is_leaving or self.is_closing:
            self._settle(now)
        elif dispatcher.queue.length:
            dispatcher.offer(worker.device, now)

    def faulted(
        self, worker: Worker, problem: Problem, verdict: str, now: float, *, has_started: bool
    ) -> None:
        """Its context has died. It flushes its files, and then hangs up."""
        if worker.has_loaded and not worker.is_accounted_for:
            worker.pool.write_off(worker, now)
            worker.kill_at = min(worker.kill_at, now + _FLUSH_SECONDS)
            self._lose(worker, problem, "context_lost", {"error": verdict}, now, has_started=has_started)
            self._settle(now)

    def hung_up(self, worker: Worker, now: float, *, has_started: bool) -> None:
        """It is dying, which takes the driver a while. A standby need not wait for that."""
        worker.pool.kill(worker, now, is_accounted_for=False)
        if worker.request is not None and not has_started:
            self.dispatcher.requeue(self.dispatcher.release(worker, now), now)
        self._settle(now)

    def exited(self, worker: Worker, problem: Problem, ending: str, now: float, *, has_started: bool) -> None:
        """``problem`` is what to report, if its end is news."""
        was_expected = worker.is_accounted_for
        worker.pool.write_off(worker, now)
        if not worker.has_loaded and not was_expected:
            self._count_failed_load(worker, problem, now, lacked_room=False, may_pass=True)
        elif not was_expected:
            self._lose(worker, problem, "worker_died", {"ending": ending}, now, has_started=has_started)
        elif worker.request is not None:  # It was killed for not starting its request, and may just have.
            self._give_up_request(worker, problem, now, has_started=has_started)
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
        """``progress`` is that of each worker which is loading or has a request."""
        due = math.inf
        for worker in self.versions.workers():
            if now >= worker.kill_at:
                worker.pool.kill(worker, now)
            if worker not in progress:  # Perhaps it has been given a request in this very loop.
                continue
            if worker.state is State.loading:
                due = min(due, self._check_load(worker, progress[worker], now))
            elif worker.request is not None:
                due = min(due, self._check_request(worker, worker.request, progress[worker], now))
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

    def _check_request(self, worker: Worker, request: Request, progress: Progress, now: float) -> float:
        name, device, timeout = self._plan.name, worker.device, request.timeout
        assert timeout is not None
        if worker.state is State.exiting:
            if now >= worker.killed_at + LONGEST_DEATH:
                text = f"The worker of {name} on {device} has stopped, and does not die. {NOT_AGAIN}"
                self._give_up_request(
                    worker, Problem("WorkerDied", text, device), now, has_started=progress.has_started
                )
        elif not progress.has_started:
            if now >= request.sent_at + min(max(timeout, _LEAST_PATIENCE), _MOST_PATIENCE):
                self.actions.append(Emit("restart", device, "unresponsive", worker=worker))
                worker.pool.kill(worker, now)
        elif now >= progress.deadline:
            text = (
                f"A request to {name} was still running on {device} after timeout={timeout:g} s, so its "
                f"worker was killed. {NOT_AGAIN}{progress.stderr}"
            )
            worker.pool.kill(worker, now)
            problem = Problem("DeadlineExceeded", text, device)
            self._lose(worker, problem, "deadline_exceeded", {"timeout": timeout}, now, has_started=True)
        elif request.is_heard and now >= progress.paused_at + self._longest_pause(worker, timeout):
            text = (
                f"A stream of {name} was closed, because it had not been read for "
                f"{now - progress.paused_at:.1f} s and its worker was needed. Read it sooner, close it, or "
                "raise timeout."
            )
            request.is_heard, request.last_word = False, Problem("DeadlineExceeded", text, device)
            self.actions.append(CloseStream(worker, request))
        return min(progress.deadline, now + timeout) if worker.state is not State.exiting else math.inf

    def _longest_pause(self, worker: Worker, timeout: float) -> float:
        if self.is_closing and not self._waits_for_readers:
            return timeout if timeout != math.inf else _LONGEST_PAUSE
        # Once it has been replaced it is in nobody's way, unless it holds the only room or a slot.
        pool = self.versions.current.pools[worker.device]
        assert worker.request is not None
        is_in_the_way = (
            worker.state is State.active or pool.is_tight or not pool.serving or worker.request.slot
        )
        is_wanted = self.versions.is_making_way or (
            is_in_the_way and self.dispatcher.is_wanted(worker.device)
        )
        return timeout if is_wanted else math.inf

    # What follows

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

    def _lose(
        self,
        worker: Worker,
        problem: Problem,
        reason: str,
        details: dict[str, object],
        now: float,
        *,
        has_started: bool,
    ) -> None:
        worker.is_accounted_for = True
        self.actions += [Fault(problem), Emit("restart", worker.device, reason, details, worker)]
        if worker.request is not None:
            self._give_up_request(worker, problem, now, has_started=has_started)

    def _give_up_request(self, worker: Worker, problem: Problem, now: float, *, has_started: bool) -> None:
        request = self.dispatcher.release(worker, now)
        if has_started:
            self.dispatcher.fail(request, problem, worker.device)
        else:
            self.dispatcher.requeue(request, now)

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
        timeouts = (
            worker.request.sent_at + (worker.request.timeout or 0) for worker in workers if worker.request
        )
        later = (each for each in timeouts if each > now)
        self._due = min(
            due, self._due if self._due > now else math.inf, *later, *(each.kill_at for each in workers)
        )

    def _stop_if_drained(self, now: float) -> None:
        busy = [worker for worker in self.versions.workers() if worker.request]
        if not self.versions.is_stopped and not any(
            worker.request and worker.request.is_heard for worker in busy
        ):
            self.versions.stop(now)
            for worker in busy:  # Nobody is waiting for what they run.
                worker.kill_at = min(worker.kill_at, now + _HURRIED_SECONDS)
