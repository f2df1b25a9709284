"""What becomes of the requests of a worker that is late or lost."""

import math
from collections.abc import Container

from oakum.service.protocol import Plan, Problem
from oakum.service.scheduling.actions import Action, CloseStream, Emit, Fault, Recall
from oakum.service.scheduling.dispatcher import Dispatcher
from oakum.service.scheduling.state import Progress, Request, State, Worker, id_of
from oakum.service.scheduling.versions import LONGEST_DEATH, Versions

_NOT_AGAIN = "The request was not run again, and another worker takes the next."
_REASONS = {
    "ContextLost": "context_lost",
    "WorkerDied": "worker_died",
    "DeadlineExceeded": "deadline_exceeded",
}

# How long a worker may take to start on what it was sent: the timeout, within these bounds.
_LEAST_PATIENCE, _MOST_PATIENCE = 3.0, 60.0
# A service that closes with no timeout of any kind waits so long for a stream's reader.
_LONGEST_PAUSE = 30.0


class Verdicts:
    def __init__(self, plan: Plan, versions: Versions, dispatcher: Dispatcher, out: list[Action]) -> None:
        self.waits_for_readers = True
        self._plan, self._versions, self._dispatcher, self._out = plan, versions, dispatcher, out

    def report(
        self, worker: Worker, problem: Problem, started: Container[Request], details: dict[str, object]
    ) -> None:
        worker.is_accounted_for = True
        reason = _REASONS[problem.kind]
        running = [request for request in worker.requests if request in started]
        guilty = id_of(running[0]) if len(running) == 1 and not running[0].had_company else None
        self._out += [
            Fault(reason, problem),
            Emit("restart", worker.device, reason, details, worker, None, guilty),
        ]

    def save(self, worker: Worker, started: Container[Request], kind: str, now: float) -> None:
        """Takes from a lost worker all that can still be answered. The rest is for ``blame``."""
        dispatcher = self._dispatcher
        unstarted = [request for request in worker.requests if request not in started]
        dispatcher.requeue(dispatcher.release(worker, unstarted, now))
        if len(worker.requests) < 2 or any(request.had_company for request in worker.requests):
            return
        suspects = []
        for request in worker.requests:
            request.had_company = True
            if request.is_heard and not _why_not_again(request):
                suspects.append(request)
        for request in dispatcher.release(worker, suspects, now):
            request.had_company, request.is_suspect, request.has_run_before = False, True, True
            request.lost_with = worker
        if suspects:
            self._out.append(Emit("isolate", worker.device, _REASONS[kind], {"requests": len(suspects)}))
        dispatcher.requeue(suspects)

    def blame(self, worker: Worker, started: Container[Request], problem: Problem, now: float) -> None:
        """``problem`` has one line on what happened, and then any from stderr."""
        self.save(worker, started, problem.kind, now)
        line, newline, stderr = problem.text.partition("\n")
        for request in self._dispatcher.release(worker, list(worker.requests), now):
            if not request.had_company:
                if request.is_suspect:
                    self._dispatcher.stop_isolating(request.lost_with)
                text, cause = f"{line} {_NOT_AGAIN}{newline}{stderr}", problem.cause
            else:  # The cause and stderr may hold another client's data.
                text = f"{line} This request may be innocent, since others were running too. "
                text, cause = f"{text}It was not run again, because {_why_not_again(request)}.", None
            self._dispatcher.fail(request, Problem(problem.kind, text, problem.device, cause), worker.device)

    def check(self, worker: Worker, progress: Progress, now: float) -> float:
        """For a worker that has requests. Returns when to look again."""
        name, device = self._plan.name, worker.device
        if worker.state is State.exiting:
            if now >= worker.killed_at + LONGEST_DEATH:
                text = f"The worker of {name} on {device} has stopped, and does not die."
                self._condemn(worker, Problem("WorkerDied", text, device), now)
            return math.inf
        if not progress.started and now >= _must_start_by(worker):
            self._out.append(Emit("restart", device, "unresponsive", worker=worker))
            worker.pool.kill(worker, now)
            return math.inf
        due, expired = math.inf, []
        for request in worker.requests:
            timeout = request.timeout or math.inf
            deadline, paused_at = progress.started.get(request, (math.inf, math.inf))
            if now >= deadline:
                text = (
                    f"A request to {name} was still running on {device} after timeout={timeout:g} s, so its "
                    f"worker was killed.{progress.stderr}"
                )
                problem = Problem("DeadlineExceeded", text, device)
                self.report(worker, problem, progress.started, {"timeout": timeout})
                self._condemn(worker, problem, now)
                return math.inf
            if (
                request.is_heard
                and paused_at < now
                and now >= paused_at + self._longest_pause(worker, request)
            ):
                self._cut_off(worker, request, now - paused_at)
            if request in progress.started:
                request.expires = math.inf
            elif now >= request.expires:
                expired.append(request)
            due = min(due, deadline, now + timeout, request.expires if request.expires > now else math.inf)
        if expired:
            self._out.append(Recall(worker, expired))
        return due

    def _condemn(self, worker: Worker, problem: Problem, now: float) -> None:
        """It may be starting a request just now, so only a recall tells which ones it has begun."""
        worker.verdict = problem
        self._out.append(Recall(worker, list(worker.requests)))
        worker.pool.kill(worker, now)

    def _cut_off(self, worker: Worker, stream: Request, seconds: float) -> None:
        text = (
            f"A stream of {self._plan.name} was closed, because it had not been read for {seconds:.1f} s and "
            "its worker was needed. Read it sooner, close it, or raise timeout."
        )
        stream.is_heard, stream.last_word = False, Problem("DeadlineExceeded", text, worker.device)
        self._out.append(CloseStream(worker, stream))

    def _longest_pause(self, worker: Worker, stream: Request) -> float:
        timeout = stream.timeout or math.inf
        if not self.waits_for_readers:
            return timeout if timeout != math.inf else _LONGEST_PAUSE
        # Once it has been replaced it is in nobody's way, unless it holds the only room or a slot.
        pool, slot = self._versions.current.pools[worker.device], stream.lane and stream.lane.slot
        is_in_the_way = worker.state is State.active or pool.is_tight or not pool.serving or slot
        is_wanted = self._versions.is_making_way or (
            is_in_the_way and self._dispatcher.is_wanted(worker.device)
        )
        return timeout if is_wanted else math.inf


def _why_not_again(request: Request) -> str | None:
    if request.has_yielded:
        return "it had already yielded"
    if request.lost_with:
        return "this was its second run"
    return None if request.rules and request.rules.retry else "retry is False"


def _must_start_by(worker: Worker) -> float:
    oldest = next(iter(worker.requests))
    patience = min(max(oldest.timeout or math.inf, _LEAST_PATIENCE), _MOST_PATIENCE)
    return max(oldest.sent_at, worker.used_at) + patience + (oldest.rules.max_wait if oldest.rules else 0)
