"""One process's connection to a service: a thread that listens to the supervisor and to every worker."""

import contextlib
import itertools
import math
import select
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial

from oakum.core.classification import summarize
from oakum.core.errors import Unavailable
from oakum.core.events import Event
from oakum.service import frames, messages, processes
from oakum.service.caller.dispatcher import Failures, Limits
from oakum.service.caller.exchange import Exchange
from oakum.service.caller.link import Link
from oakum.service.caller.origin import Source
from oakum.service.caller.request import Request
from oakum.service.caller.stream import StreamRequest
from oakum.service.errors import from_problem
from oakum.service.messages import Close, ExpectTimeout, Hello, Problem, Refresh, Status, Update
from oakum.service.wire import NO_SIGNAL, NO_WAIT, Wire, pair

_SUPERVISOR_ATTEMPTS = 3
_TRIM_AFTER = 5.0
# While the service closes, a stream that nobody has read for this long is taken to be abandoned.
_ABANDONED_AFTER = 1.0


class Connection:
    def __init__(self, origin: Source, limits: Limits) -> None:
        self._origin, self._name = origin, limits.name
        self._bell, self._far_bell = pair()
        self._chores: deque[Callable[[], None]] = deque()
        self.exchange = Exchange(limits, self._post, self._wake)
        self._dispatcher = self.exchange.dispatcher
        self._lock = self._dispatcher.lock
        self._poller = select.poll()
        self._poller.register(self._far_bell, select.POLLIN)
        self._returns: dict[int, Link] = {}
        self._wire: Wire | None = None
        self._strays: set[int] = set()
        """The pids of workers whose links ended with a wire. They may live on, and keep arguments."""

        self.status: Status | None = None
        self.state = "starting"
        self.informed = threading.Event()
        """Set once the first status has come, or never will."""
        self.timeout = limits.timeout or math.inf
        self.shortest_timeout = math.inf
        self._changed = threading.Condition(self._lock)
        self._refreshes = itertools.count(1)
        self._last_refresh = Refresh(0, False)
        self._verdict: tuple[int, Problem | None] = (0, None)
        """The latest refresh that has settled, or run into trouble."""
        self._attempts = self._completed_before = 0
        self._closer: int | None = None
        self._is_closing = self._has_asked_to_close = False
        self._ended = threading.Event()

        try:
            self._connect()
        except OSError as error:
            self._release()
            raise Unavailable(
                f"{self._name} has closed, or cannot be started ({summarize(error)})."
            ) from error
        threading.Thread(target=self._run, name="oakum-service", daemon=True).start()

    # For any thread

    def expect_timeout(self, seconds: float) -> None:
        with self._lock:
            self.shortest_timeout = min(self.shortest_timeout, seconds)
            self._post(ExpectTimeout(seconds))

    def withdraw(self, request: Request) -> None:
        if self.exchange.is_reentered():
            self.withdraw_soon(request)
        else:
            self.exchange.withdraw(request)

    def refresh(self, *, restart: bool, timeout: float | None) -> bool:
        """Waits until every worker and standby is ready. False if ``timeout`` passes first."""
        self.exchange.refuse_to_block()
        with self._lock:
            number = next(self._refreshes)
            self._last_refresh = Refresh(number, False)
            is_ready = not restart and self.status is not None and self.status.settled
            if self._dispatcher.refusal is None:
                self._post(Refresh(number, restart))
            has_verdict = self._changed.wait_for(
                lambda: self._verdict[0] >= number or self._dispatcher.refusal is not None, timeout
            )
            if self._dispatcher.refusal is not None:
                raise Unavailable(self._dispatcher.refusal)
            if has_verdict and (trouble := self._verdict[1]):
                raise from_problem(trouble)
            return has_verdict or is_ready

    def close(self, timeout: float | None) -> None:
        """Drains for at most ``timeout``, and waits until every process has gone."""
        self._closer = threading.get_ident()
        self.close_soon()
        if not self.exchange.may_block():
            return  # The thread finishes closing, and the program's exit waits for it.
        try:
            if self._ended.wait(timeout):
                return
        except BaseException:
            self._soon(self._abort)
            raise
        self._soon(self._abort)
        self._ended.wait()

    # For finalizers too, so they take no lock

    def close_soon(self) -> None:
        self._dispatcher.refusal = self._dispatcher.refusal or f"{self._name} has been closed."
        self._is_closing = True
        self._wake()

    def withdraw_soon(self, request: Request) -> None:
        self._soon(partial(self.exchange.withdraw, request))

    def disinherit(self) -> None:
        """In a forked child, where the thread is gone and any lock may be held."""
        self.exchange.disinherit(f"{self._name} was called in the parent of this process.")
        self._ended = threading.Event()
        self._release()
        self._ended.set()

    def _soon(self, chore: Callable[[], None]) -> None:
        self._chores.append(chore)
        self._wake()

    def _wake(self) -> None:
        if self._ended.is_set():  # A finalizer may come so late that the modules have gone.
            return
        with contextlib.suppress(OSError):  # It is ringing already, or all is over.
            self._bell.send(b"!", NO_WAIT | NO_SIGNAL)

    def _post(self, message: object) -> None:
        if self._wire is not None:
            self._wire.post(message)
            if self._wire.backlog:
                self._wake()

    # The thread

    def _run(self) -> None:
        self.exchange.listener = threading.get_ident()
        reason = f"{self._name} has been closed."
        try:
            while self._wire is not None:
                self._turn(self._wire)
        except BaseException as error:
            reason = f"{self._name} has stopped, after an error in its caller's thread ({summarize(error)})."
            self._origin.reap(kill=True)
            raise
        finally:
            with self._lock:
                failures = self._dispatcher.stop(self._dispatcher.refusal or reason)
                self.status, self.state = None, "closed" if self._is_closing else "failed"
                self._release()
                self._changed.notify_all()
            self.exchange.deliver(failures)
            self.exchange.listener = None
            self._origin.close()
            self.informed.set()
            self._ended.set()

    def _turn(self, wire: Wire) -> None:
        dispatcher = self._dispatcher
        nap = _ABANDONED_AFTER / 4 if self._is_closing else _TRIM_AFTER
        if dispatcher.next_expiry != math.inf:
            nap = max(0.0, min(nap, dispatcher.next_expiry - time.monotonic()))
        if wire.backlog:
            nap = min(nap, 0.005)
            with self._lock:
                wire.flush()
        events = self._poller.poll(nap * 1000)
        for descriptor, _ in events:
            if link := self._returns.get(descriptor):
                self._read(link)
            elif descriptor == self._far_bell.fileno():
                self._far_bell.recv(4096)
                while self._chores:
                    self._chores.popleft()()
            elif descriptor == wire.socket.fileno():
                self._listen(wire)
        if dispatcher.next_expiry != math.inf and (now := time.monotonic()) >= dispatcher.next_expiry:
            with self._lock:
                failures = dispatcher.expire(now)
            self.exchange.deliver(failures)
        if self._is_closing:
            self._close_if_drained()
        elif not events and nap == _TRIM_AFTER:
            if self.exchange.completed == self._completed_before:  # Direct calls do not wake this thread.
                self.exchange.outbox.trim()
            self._completed_before = self.exchange.completed

    def _read(self, link: Link) -> bool:
        try:
            frame = link.back.recv(frames.LARGEST, NO_WAIT)
        except BlockingIOError:
            return False
        if frame:  # It is empty once the supervisor has let go of this caller, as the wire will say.
            self.exchange.hear(link, frame)
        return bool(frame)

    def _listen(self, wire: Wire) -> None:
        for message, descriptors in wire.receive():
            if isinstance(message, messages.Link):
                link = Link(message, descriptors)
                self._returns[link.back.fileno()] = link
                self._poller.register(link.back, select.POLLIN)
                with self._lock:
                    self._dispatcher.links[link.worker] = link
            elif isinstance(message, Update):
                self._update(message)
            else:
                self.exchange.notes.deliver(message)
        if wire.ended:
            self._lose_supervisor(wire)

    def _update(self, update: Update) -> None:
        status, guilty = update.status, []
        for worker, ticket, problem in update.departures:
            link = self._drain(self._dispatcher.links[worker])
            if problem is not None:
                self.exchange.notes.record_fault(problem)
            guilty.append((link, {ticket: problem} if problem else {}))
        for event in update.events:
            self.exchange.notes.deliver(event)
        with self._lock:
            self.status, self.state = status, status.state
            for pid in {link.pid for link, _ in guilty} | (self._strays - update.living):
                self._strays.discard(pid)
                self.exchange.outbox.forget(pid)
            fatal = [(self._dispatcher.disconnect(link, verdicts), link) for link, verdicts in guilty]
            refused = self._dispatcher.update(status)
            if status.settled or status.trouble:
                self._verdict = status.refreshed, status.trouble
                self._changed.notify_all()
        self.informed.set()
        if status.workers or status.trouble:
            self._attempts = 0
        for failures, link in fatal:
            self.exchange.deliver(failures, link)
        self.exchange.deliver(refused)

    def _drain(self, link: Link) -> Link:
        """Reads the last replies of a worker that has gone."""
        self._poller.unregister(link.back)
        del self._returns[link.back.fileno()]
        while self._read(link):
            pass
        return link

    def _connect(self) -> None:
        self._attempts += 1
        wire = Wire(self._origin.connect())
        self._poller.register(wire.socket, select.POLLIN)
        with self._lock:
            wire.post(Hello(), [self.exchange.outbox.fd])
            self._wire = wire
            if self.shortest_timeout != math.inf:
                wire.post(ExpectTimeout(self.shortest_timeout))
            if self._last_refresh.number > self._verdict[0]:
                wire.post(self._last_refresh)

    def _hang_up(self, wire: Wire) -> None:
        self._poller.unregister(wire.socket)
        with self._lock:
            self._wire = None
            wire.close()

    def _lose_supervisor(self, wire: Wire) -> None:
        """Its workers die with it. With no boards to read, a request that a worker has read has started."""
        self._hang_up(wire)
        ending = self._origin.reap()
        text = f"The supervisor of {self._name} {ending}, and its workers with it."
        fatal: list[tuple[Failures, Link]] = []
        with self._lock:
            self.status, self.state = None, "starting"
            self._dispatcher.router.update(None, [])
        for link in list(self._dispatcher.links.values()):
            if self._origin.is_owner and not self._has_asked_to_close:
                processes.kill_group(link.pid)
            self._strays.add(link.pid)
            self._drain(link)
            with self._lock:
                started = link.sent.keys() - {request.ticket for request in link.recall()}
                problem = Problem("WorkerDied", f"{text} The request was not run again.", link.place)
                fatal.append((self._dispatcher.disconnect(link, dict.fromkeys(started, problem)), link))
        if not self._has_asked_to_close:
            self._reconnect(text, ending)
        for failures, link in fatal:
            self.exchange.deliver(failures, link)

    def _reconnect(self, text: str, ending: str) -> None:
        try:
            if self._attempts >= _SUPERVISOR_ATTEMPTS:
                raise OSError(f"that happened {self._attempts} times running; see this process's stderr")
            self._connect()
        except OSError as error:
            gone = f"{text} It cannot be started again: {error}."
            self._dispatcher.refusal = gone if self._origin.is_owner else f"{self._name} has been closed."
            return
        self.exchange.notes.record_fault(Problem("WorkerDied", text, None))
        event = Event("restart", time.time(), None, self._name, "supervisor_died", {"ending": ending})
        self.exchange.notes.deliver(event)

    # Closing

    def _close_if_drained(self) -> None:
        failures: Failures = []
        with self._lock:
            self._changed.notify_all()
            self._dispatcher.room.notify_all()
            for request in self._dispatcher.running():
                if _is_abandoned(request):
                    self._dispatcher.withdraw(request)
                    failures.append(
                        (request, Unavailable(f"{self._name} was closed before the stream's end."))
                    )
            # A signal handler may be closing from inside a call, which then cannot end before this does.
            requests = self._dispatcher.requests.values()
            is_drained = all(
                each.is_unheard or (each.is_direct and each.thread == self._closer) for each in requests
            )
        self.exchange.deliver(failures)
        if is_drained and not self._has_asked_to_close:
            self._ask_to_close(at_once=False)

    def _abort(self) -> None:
        with self._lock:
            failures = self._dispatcher.abort(f"{self._name} was closed before the request had finished.")
        self.exchange.deliver(failures)
        self._ask_to_close(at_once=True)

    def _ask_to_close(self, at_once: bool) -> None:
        self._has_asked_to_close = True
        if self._origin.is_owner:
            with self._lock:
                self._post(Close(at_once))
        elif self._wire is not None:
            self._hang_up(self._wire)

    def _release(self) -> None:
        wire, self._wire = self._wire, None
        for part in (
            wire,
            self._bell,
            self._far_bell,
            self.exchange.outbox,
            *self._dispatcher.links.values(),
        ):
            if part is not None:
                part.close()


def _is_abandoned(request: Request) -> bool:
    if not isinstance(request, StreamRequest) or request.is_unheard:
        return False
    is_stalled = len(request.items) > frames.STREAM_WINDOW // 2
    return is_stalled and time.monotonic() - request.moved_at > _ABANDONED_AFTER
