"""A session's thread. It reads the answers, sends what has been held, and sees the session to its end."""

import contextlib
import contextvars
import itertools
import math
import os
import pickle
import threading
import time
import traceback
from typing import Any

from oakum.core import events
from oakum.core.classification import summarize
from oakum.core.errors import Unavailable
from oakum.service import errors, greeting, logs, protocol, status
from oakum.service.client.connection import Connection
from oakum.service.client.deliveries import SLOW_SECONDS
from oakum.service.client.origin import Owner, Server
from oakum.service.client.request import Outcome, Request
from oakum.service.client.session import Session
from oakum.service.protocol import Problem
from oakum.service.transport.channel import File

#: A supervisor that has not written its page for so long is taken to be stuck, and is replaced.
STUCK_SECONDS = 5.0

_SUPERVISOR_ATTEMPTS = 3
_START_SECONDS = 120.0
_RETRY_SECONDS = 0.02
# After an order to close at once, which gives idle workers a little time to exit.
_ABORT_SECONDS = 3.0
_DELIVERY_SECONDS = 10.0
_MOST_AT_ONCE = 64
# For an urgent request's thread to take the GIL, which the thread of a bulk job would keep for a whole batch.
_URGENT_PAUSE_SECONDS = 50e-6


class Reader:
    def __init__(self, session: Session) -> None:
        self._session, self._origin = session, session.origin
        self.is_closing = self.is_bounded = False
        self.closer: int | None = None
        """The thread that is waiting in ``close``. 0 stands for every thread, at the program's exit."""
        self._kill_at = math.inf
        self._attempts = self._silent_looks = 0
        self._last_beat = self._look_at = self._retry_at = 0.0
        self._why_killed: str | None = None

    def start(self) -> None:
        threading.Thread(target=self._run, name="oakum-service", daemon=True).start()

    def abort(self) -> None:
        """A chore: fails every request now."""
        session = self._session
        problem = Problem("Unavailable", f"{session.name} was closed before the request had finished.")
        while session.held:
            session.fail(session.held.popleft(), problem)
        for connection in list(session.connections.values()):
            for request in list(connection.requests.values()):
                self._cut(request, problem)
            if isinstance(self._origin, Owner):
                session.post(connection, protocol.Close(True, True))
                connection.was_told_to_close = True
                is_stuck = self._origin.page.silence() > 1.5 * status.BEAT_SECONDS
                self._kill_at = min(self._kill_at, time.monotonic() + (0 if is_stuck else _ABORT_SECONDS))

    def _run(self) -> None:
        session = self._session
        session.reader = threading.get_ident()
        try:
            while session.refusal is None or session.connections or session.held or session.chores:
                self._turn()
        except BaseException as error:
            session.refusal = (
                f"{session.name} has stopped, after an error in its caller's thread ({summarize(error)})."
            )
            if isinstance(self._origin, Owner):
                self._origin.kill()
            for connection in list(session.connections.values()):
                self._lose(connection)
            raise
        finally:
            session.fail_held()
            session.deliveries.finish(_DELIVERY_SECONDS)
            session.end()

    def _turn(self) -> None:
        session = self._session
        assert session.poller is not None
        is_urgent = session.held or self.is_closing or session.deliveries.tend()
        seconds = SLOW_SECONDS if is_urgent else status.BEAT_SECONDS
        for connection in list(session.connections.values()):
            if connection.unsent and connection.flush():
                seconds = 0.001
        for descriptor, _ in session.poller.poll(seconds):
            if descriptor == session.wakeups.fd:
                os.read(descriptor, 1)
            elif ready := session.connections.get(descriptor):
                self._read(ready)
        while session.chores:
            session.chores.popleft()()
        now = time.monotonic()
        if session.held and (
            now >= self._retry_at or (isinstance(self._origin, Owner) and session.connection is None)
        ):
            self._send_held(now)
        if session.deferred and (self.is_closing or now >= self._look_at):  # Their loop may be held up.
            session.send_deferred()
        if now >= self._look_at:
            self._look_at = now + status.BEAT_SECONDS
            self._look_around()
        if self.is_closing or session.refusal is not None:
            self._close_if_done(now)

    def _look_around(self) -> None:
        session = self._session
        session.inbox.trim()
        session.outbox.trim()
        if (direct := session.direct) is not None and direct.is_withdrawn:  # After a second Ctrl-C.
            session.resume_reader()
        if isinstance(self._origin, Owner):
            # Counted in looks, since this process may have been frozen together with the supervisor.
            beat = self._origin.page.cells[status.BEAT]
            self._silent_looks, self._last_beat = (
                self._silent_looks + 1 if beat == self._last_beat else 0,
                beat,
            )
            if self._silent_looks * status.BEAT_SECONDS >= (STUCK_SECONDS if beat else _START_SECONDS):
                self._why_killed = "was stuck, and has been killed"
                self._origin.kill()

    # Reading

    def _read(self, connection: Connection) -> None:
        session = self._session
        for _ in range(_MOST_AT_ONCE):
            session.is_reading = True
            try:
                if (direct := session.direct) is not None and direct.connection in (connection, None):
                    received = None
                else:
                    received = connection.receive()
            except EOFError:
                session.is_reading = False
                return self._lose(connection)
            session.is_reading = False
            if received is None:
                return
            self._hear(connection, *received)

    def _hear(self, connection: Connection, message: Any, files: list[File] | None) -> None:
        session, kind = self._session, type(message)
        if kind is protocol.Answer or kind is protocol.Raised or kind is protocol.Failed:
            outcome = Outcome(message, session, connection, files)
            if request := connection.requests.pop(message.id, None):
                self._end(request, outcome, connection)
            elif kind is protocol.Failed and not message.id:  # It has no room for this client.
                connection.refusal = message.problem.text
                for request in connection.take_requests():
                    session.fail(request, message.problem)
        elif kind is protocol.Answers:
            last_urgent = _find_last_urgent(connection, message.answers)
            for answer in message.answers:
                self._hear(connection, answer, files)
                if answer is last_urgent:
                    time.sleep(_URGENT_PAUSE_SECONDS)
        elif kind is protocol.Item:
            outcome = Outcome(message, session, connection, files)
            if (request := connection.requests.get(message.id)) and not request.is_withdrawn:
                request.add(outcome)
        elif kind is protocol.Note:
            context = getattr(connection.requests.get(message.id), "context", None)
            (context or contextvars.copy_context()).run(_pass_on, pickle.loads(message.pickled))
        elif kind is protocol.Receipt:
            if (request := connection.requests.get(message.id)) and (receipt := request.receipt):
                request.receipt = None
                receipt.release()
        elif kind is protocol.Ended:
            session.record(message.method, message.arrived, message.device, message.outcome, message.batch)
        elif kind is protocol.Welcome:
            connection.welcome(message, files)
        elif kind is protocol.Draining:
            self._retire(connection)
        elif kind is protocol.Promoted and isinstance(self._origin, Owner) and files:
            self._origin.version = files, message.preload

    def _end(self, request: Request, outcome: Outcome, connection: Connection) -> None:
        session, message = self._session, outcome.message
        if type(message) is protocol.Failed and message.is_refused and not request.is_withdrawn:
            is_full = message.problem.kind == "Busy"
            if request.is_patient if is_full else self._may_move(request):
                request.connection, request.server = None, connection.plan.identity
                self._retry_at = max(self._retry_at, time.monotonic() + _RETRY_SECONDS * is_full)
                session.held.append(request)
                return
        if type(message) is not protocol.Answer and (extras := getattr(request.message, "extras", None)):
            outcome.may_import = not extras.is_plain
        session.finish(request, outcome)
        if request.receipt is not None:
            with contextlib.suppress(RuntimeError):  # It was released before the request was sent again.
                request.receipt.release()

    # Connections that end, and requests that wait for the next

    def _retire(self, connection: Connection) -> None:
        session = self._session
        if session.connection is connection and not isinstance(self._origin, Owner):
            session.connection = None

    def _lose(self, connection: Connection) -> None:
        """Its workers die with the supervisor. A request that one had been given may have run."""
        session, origin = self._session, self._origin
        assert session.poller is not None
        if session.connection is connection:
            session.connection = None
        session.poller.unregister(connection.socket)
        del session.connections[connection.socket.fileno()]
        connection.hang_up()
        ending = "has gone"
        if isinstance(origin, Owner):
            ending = origin.reap()
            ending, self._why_killed, self._silent_looks, self._kill_at = (
                self._why_killed or ending,
                None,
                0,
                math.inf,
            )
        text = f"The supervisor of {session.name} {ending}, and its workers with it."
        running, last_read = connection.may_have_run()
        taken = connection.take_requests()
        is_run = [
            type(each.message) is protocol.Submit
            and (each.message.id in running or each.message.id <= last_read)
            for each in taken
        ]
        for request in (each for each, has_run in zip(taken, is_run, strict=True) if not has_run):
            request.connection, request.server = None, connection.plan.identity
            if isinstance(request.message, protocol.AwaitReady):
                request.message.restarts = False
            session.held.append(request)
        if isinstance(origin, Owner) and (not connection.was_told_to_close or self._is_any_held_awaited()):
            self._replace_supervisor(origin, connection, text, ending)
        for request in (each for each, has_run in zip(taken, is_run, strict=True) if has_run):
            session.fail(request, Problem("WorkerDied", f"{text} The request was not run again."))

    def _replace_supervisor(self, origin: Owner, lost: Connection, text: str, ending: str) -> None:
        session, summary = self._session, origin.page.summary()
        self._attempts = 1 if summary.workers or summary.state != "starting" else self._attempts + 1
        for client, _, _, arrived in origin.page.running():
            origin.page.cells[status.FAILED] += 1
            if client != lost.number and origin.plan.reports_requests:
                session.record("", arrived, None, "WorkerDied")
        try:
            if self._attempts >= _SUPERVISOR_ATTEMPTS:
                raise Unavailable(f"that happened {self._attempts} times running; see this process's stderr")
            origin.turn_page(text)
            session.connect()
        except (Unavailable, OSError) as error:
            session.refusal = f"{text} It cannot be started again: {str(error).rstrip('.')}."
            session.fail_held()
        else:
            _pass_on(
                events.Event(
                    "restart", time.time(), None, session.name, "supervisor_died", {"ending": ending}
                )
            )

    def _may_move(self, request: Request) -> bool:
        """Whether it may go to a successor of its server, which may have another model."""
        if not isinstance(self._origin, Server) or type(request.message) is not protocol.Submit:
            return type(request.message) is protocol.AwaitReady and isinstance(self._origin, Server)
        if request.wait is None:
            request.wait = self._session.patience(request.message.wait)
        return time.monotonic() < request.arrived + request.wait

    def _is_any_held_awaited(self) -> bool:
        return not all(each.is_withdrawn for each in self._session.held.copy())

    def _send_held(self, now: float) -> None:
        session, connection, failure = self._session, self._session.connection, ""
        self._retry_at = now + _RETRY_SECONDS
        may_come, count = False, len(session.held)
        if connection is None and self._is_any_held_awaited():
            try:
                if isinstance(self._origin, Owner):
                    raise Unavailable(session.refusal)
                connection = session.connect()
            except Unavailable as error:
                failure, may_come = str(error), isinstance(error, greeting.NotYet)
        for request in [session.held.popleft() for _ in range(count)]:
            is_same = connection is not None and request.server in (None, connection.plan.identity)
            if request.is_withdrawn:
                session.withdraw(request) if request.connection else session.settle(request)
            elif connection is None and may_come and self._may_move(request):
                session.held.append(request)
            elif connection is None or not (is_same or self._may_move(request)):
                text = (
                    failure
                    or f"Another server has taken the place of {session.name}, and may have another model."
                )
                session.fail(request, Problem("Unavailable", text))
            else:
                if isinstance(self._origin, Server) and self._may_move(request) and request.wait:
                    request.message.wait = max(0.0, request.arrived + request.wait - time.monotonic())
                request.was_held = True
                session.send(request, connection)

    # Closing

    def _close_if_done(self, now: float) -> None:
        session = self._session
        living = {thread.ident for thread in threading.enumerate()}
        for stream in list(session.streams):
            # Nobody could read it before `close` has returned.
            if (
                stream.is_paused
                and (self.closer == 0 or stream.threads & living <= {self.closer})
                and self.closer is not None
            ):
                self._cut(
                    stream, Problem("Unavailable", f"{session.name} was closed before the stream's end.")
                )
        for connection in list(session.connections.values()):
            if not isinstance(self._origin, Owner):
                self._leave_if_done(connection)
            elif (
                not connection.was_told_to_close
                and not session.held
                and not any(each.is_patient for each in connection.awaited())
            ):
                connection.was_told_to_close = True
                session.post(connection, protocol.Close(False, self.is_bounded))
        if isinstance(self._origin, Owner) and now >= self._kill_at:
            self._origin.kill()

    def _leave_if_done(self, connection: Connection) -> None:
        session = self._session
        if not (connection.awaited() or session.held or connection.unsent):
            connection.refusal = session.refusal
            if connection.awaited():  # Another thread has just sent one.
                connection.refusal = None
            else:
                self._lose(connection)

    def _cut(self, request: Request, problem: Problem) -> None:
        """Ends it here. Its arguments stay as they are until the supervisor says that it is over."""
        if not request.is_withdrawn:
            self._session.withdraw(request)
            request.finish(Outcome(protocol.Failed(0, None, problem, False), self._session))


def _find_last_urgent(connection: Connection, answers: list[protocol.Answer]) -> protocol.Answer | None:
    """The last that has a higher priority than those after it. A batch is in order of priority."""

    def priority(answer: protocol.Answer) -> int:
        return request.priority if (request := connection.requests.get(answer.id)) else 0

    lowest = priority(answers[-1])
    urgent = list(itertools.takewhile(lambda answer: priority(answer) > lowest, answers))
    return urgent[-1] if urgent else None


def _pass_on(note: object) -> None:
    try:
        if isinstance(note, logs.Output):
            logs.write(note)
        elif isinstance(note, logs.Log):
            logs.deliver(note)
        elif isinstance(note, events.Event):
            events.publish(note)
    except errors.containable():  # A broken log filter or callback must not stop the service.
        traceback.print_exc()
