"""Watches workers: hears what they say, holds them to their deadlines, and gives the verdict on each end."""

import math
import time

from oakum.core.events import Event
from oakum.service import board, processes
from oakum.service.messages import (
    Faulted,
    Leaking,
    LoadFailed,
    Log,
    Mismatch,
    Output,
    Plan,
    Problem,
    Ready,
    Rules,
)
from oakum.service.supervisor.callers import Callers
from oakum.service.supervisor.crew import HEAD_START, Crew
from oakum.service.supervisor.member import LEAVING, LOADING, STANDBY, Member
from oakum.service.weights.hints import explain_death
from oakum.service.weights.store import Store

# For a worker that has nothing left to do but exit.
EXIT_SECONDS = 10.0

# Tidying up after a request can take a worker a while.
_LEAST_PATIENCE = 3.0

_NOT_AGAIN = "The request was not run again, and another worker takes the next."


class Watch:
    def __init__(self, plan: Plan, callers: Callers, store: Store) -> None:
        self._plan, self._callers, self._store = plan, callers, store
        self.methods: dict[str, Rules] = {}
        self._patience = math.inf

    def expect_timeout(self, seconds: float) -> None:
        self._patience = min(self._patience, max(seconds, _LEAST_PATIENCE))

    def listen(self, crew: Crew, member: Member) -> None:
        for message, _ in member.wire.receive():
            if isinstance(message, Output | Log | Event):
                self._callers.relay(message)
            elif isinstance(message, Ready) and member.role == LOADING:
                self.read_output(member)
                crew.welcome(member, message)
                crew.nursery.learn(message.imports)
                if not crew.is_fallback:
                    self.methods = message.methods
            elif isinstance(message, Mismatch):
                member.is_accounted_for = True
                member.kill()
                crew.nursery.unlearn(member.device, message.variable)
            elif isinstance(message, LoadFailed):
                member.load_error = message.error
            elif isinstance(message, Faulted) and not member.is_accounted_for:
                self._context_lost(crew, member, message)
            elif isinstance(message, Leaking):
                self._callers.emit(
                    "restart", member.device, "out_of_memory", pid=member.pid, kept=message.kept
                )
                member.dismiss()
        if member.wire.ended and member.pid and not member.killed:
            member.kill()  # It is dying, which takes the driver a while. A standby need not wait for that.

    def read_output(self, member: Member, pipe: int | None = None) -> None:
        for each in list(member.pipes) if pipe is None else [pipe]:
            if output := member.read(each):
                self._callers.relay(output)

    def check(self, crew: Crew, member: Member, now: float) -> float:
        """Acts on whatever is overdue, and returns when to look again."""
        if member.kill_at is not None and now >= member.kill_at:
            member.kill()
        if member.killed:
            if member.pid and not member.wire.ended:
                member.kill()  # It may have been forked since.
            return math.inf if member.pid else now + 0.01
        if member.role == LOADING:
            return self._check_load(crew, member, now)
        if member.role != LEAVING and self._patience != math.inf:
            self._check_pulse(member, now)
        running, deadline = member.running, member.deadline
        if member.was_dismissed and not running and member.kill_at is None:
            member.kill_at = now + ((self._plan.load_timeout or math.inf) if member.parks else EXIT_SECONDS)
        due = member.kill_at or math.inf
        if member.is_accounted_for or not (running and deadline):
            return due
        if now >= deadline:
            self._deadline_passed(member, running, deadline)
        return min(due, deadline)

    def interrupt(self, member: Member, request: tuple[int, int]) -> None:
        if member.is_accounted_for:
            return
        self._callers.emit("restart", member.device, "interrupted", pid=member.pid)
        member.dismiss()
        if member.running == request:
            member.kill()
            self._callers.announce_departure(member, None, None)

    def bury(self, crew: Crew, member: Member, code: int | None) -> None:
        """``code`` is None for a worker that was never forked."""
        self.listen(crew, member)
        self.read_output(member)
        member.kill()  # Whatever it has started.
        if not member.is_accounted_for:
            if not member.has_loaded:
                crew.load_failed(member, self._load_problem(member, code))
            elif member.was_dismissed and not member.running:
                self._callers.announce_departure(member, None, None)
            else:
                self._died(member, code or 0)
        self._store.detach(member.number)
        crew.remove(member)
        member.close()

    def _check_load(self, crew: Crew, member: Member, now: float) -> float:
        seconds = self._plan.load_timeout
        if seconds is None or now < member.since + seconds:
            return member.since + (seconds or math.inf)
        self.read_output(member)
        text = f"it was still loading after load_timeout={seconds:g} s."
        crew.load_failed(member, member.problem("Unavailable", text))
        member.kill()
        if not member.pid:
            crew.nursery.kill()
        return now

    def _check_pulse(self, member: Member, now: float) -> None:
        """A worker that hangs between requests never starts the next, so no deadline would catch it."""
        if member.silence(now) > self._patience and not self._callers.are_behind:
            self._callers.emit("restart", member.device, "unresponsive", pid=member.pid)
            member.dismiss()
            if not member.running:
                member.kill()
                self._callers.announce_departure(member, None, None)

    def _load_problem(self, member: Member, code: int | None) -> Problem:
        if member.load_error is not None:
            return Problem("Unavailable", member.load_error.summary, member.device, member.load_error)
        if code is None:
            return member.problem("Unavailable", "no worker could be forked. See this process's stderr.")
        hint = explain_death(member.stderr)
        return member.problem("Unavailable", _joined(f"the worker {processes.describe_exit(code)}.", hint))

    def _context_lost(self, crew: Crew, member: Member, fault: Faulted) -> None:
        self.read_output(member)
        text = f"A request to {self._plan.name} killed the context of {member.device} ({fault.verdict})."
        problem = member.problem("ContextLost", _joined(text, fault.hint, _NOT_AGAIN), fault.error)
        self._replace(member, member.running, problem, "context_lost", error=fault.verdict)
        if crew.having(STANDBY):
            member.role, member.kill_at = LEAVING, time.monotonic() + HEAD_START
        else:
            member.kill()

    def _deadline_passed(self, member: Member, running: tuple[int, int], deadline: float) -> None:
        member.dismiss()
        if (member.running, member.deadline) != (running, deadline):
            return  # It answered at the last moment, and what runs now is innocent.
        member.kill()
        self.read_output(member)
        seconds = member.board[board.TIMEOUT] / 1e9
        text = (
            f"A request to {self._plan.name} was still running on {member.device} after "
            f"timeout={seconds:g} s, so its worker was killed. {_NOT_AGAIN}"
        )
        self._replace(
            member, running, member.problem("DeadlineExceeded", text), "deadline_exceeded", timeout=seconds
        )

    def _died(self, member: Member, code: int) -> None:
        ending = processes.describe_exit(code)
        text = f"The worker of {self._plan.name} on {member.device} (pid {member.pid}) {ending}."
        text = _joined(text, explain_death(member.stderr), _NOT_AGAIN if member.running else None)
        self._replace(
            member, member.running, member.problem("WorkerDied", text), "worker_died", ending=ending
        )

    def _replace(
        self,
        member: Member,
        running: tuple[int, int] | None,
        problem: Problem,
        reason: str,
        **details: object,
    ) -> None:
        self._callers.announce_departure(member, problem, running)
        self._callers.emit("restart", member.device, reason, pid=member.pid, **details)


def _joined(*sentences: str | None) -> str:
    return " ".join(filter(None, sentences))
