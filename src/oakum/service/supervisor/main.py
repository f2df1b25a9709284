"""The supervisor's loop."""

import contextlib
import math
import os
import resource
import select
import signal
import time
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from typing import NoReturn

from oakum.frameworks import forking
from oakum.service import processes
from oakum.service.messages import (
    CPU,
    Close,
    ExpectTimeout,
    Hello,
    Interrupt,
    Need,
    Plan,
    Refresh,
    Status,
)
from oakum.service.supervisor.callers import Caller, Callers
from oakum.service.supervisor.crew import Crew
from oakum.service.supervisor.member import ACTIVE, LEAVING, STANDBY, Member
from oakum.service.supervisor.nursery import Nursery
from oakum.service.supervisor.watch import EXIT_SECONDS, Watch
from oakum.service.weights.store import Store
from oakum.service.wire import Wire, adopt, receive_with_descriptors

# Requests do not pass through here, so the boards are read once in the shortest timeout, within these bounds.
# The longer one also bounds the time to notice a dead owner whose forked children keep its socket open.
_SHORTEST_NAP = 0.005
_LONGEST_NAP = 0.5

_LONGEST_CLOSE = 30.0


def main(owner: int, wire: int, door: int, plan: int, *files: int) -> NoReturn:
    processes.take_role("oakum-super")
    processes.adopt_orphans()
    # Shared weights are held as descriptors.
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    Supervisor(owner, wire, door, processes.read_sealed(plan), list(files)).run()


class Supervisor:
    def __init__(self, owner: int, wire: int, door: int, plan: Plan, files: list[int]) -> None:
        self._owner, self._door, self._plan = owner, adopt(door), plan
        self._signals, far = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(far, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self._callers = Callers(plan.name)
        self._callers.all.append(Caller(adopt(wire), is_owner=True))
        self._store = Store()
        self._watch = Watch(plan, self._callers, self._store)
        self._devices = _find_devices(plan)
        environment = os.environ | forking.thread_counts(plan.workers * len(self._devices))
        self._crews = {
            device: Crew(
                device,
                plan,
                self._callers,
                Nursery(plan, files, environment, self._callers),
                self._store,
                is_fallback=device not in self._devices,
                is_one_of_many=len(self._devices) > 1,
            )
            for device in (*self._devices, CPU)
        }
        self._nurseries = [crew.nursery for crew in self._crews.values()]
        if plan.falls_back:
            self._crews[CPU].nursery.start()
        self._nap = _LONGEST_NAP
        self._expect_timeout(plan.timeout or math.inf)
        self._closed_at: float | None = None
        self._is_awaited = False
        """A caller is waiting for every device at once, so none may fall asleep."""

    def run(self) -> NoReturn:
        while not self._is_finished():
            now = time.monotonic()
            due = self._tend(now)
            ready = [member for _, member in self._members() if member.role in (ACTIVE, STANDBY)]
            status = self._status(ready)
            self._callers.update(status, ready, frozenset(member.pid for _, member in self._members()))
            if self._is_awaited and (status.settled or status.trouble):
                self._is_awaited, due = False, now
            self._wait(min(due, now + self._nap) - time.monotonic())
        self._store.close()
        self._finish()
        os._exit(0)

    def _members(self) -> list[tuple[Crew, Member]]:
        return [(crew, member) for crew in self._crews.values() for member in crew.members]

    def _tend(self, now: float) -> float:
        if os.getppid() != self._owner:
            self._close(at_once=True)
        for nursery in self._nurseries:
            if nursery.deadline is not None and now >= nursery.deadline:
                nursery.kill()
        due = [self._watch.check(crew, member, now) for crew, member in self._members()]
        if self._closed_at is None:
            due += [crew.tend(now, may_sleep=not self._is_awaited) for crew in self._crews.values()]
        return min(due, default=math.inf)

    def _status(self, ready: list[Member]) -> Status:
        crews = [self._crews[device] for device in self._devices]
        awake = [crew for crew in crews if crew.is_awake]
        trouble = next((crew.trouble for crew in crews if crew.trouble), None)
        return Status(
            state=self._state(crews, awake),
            workers=tuple((member.number, member.pid, member.device, member.role) for member in ready),
            devices=self._devices,
            awake=frozenset(device for device, crew in self._crews.items() if crew.is_awake),
            down={
                device: crew.trouble for device, crew in self._crews.items() if crew.is_down and crew.trouble
            },
            settled=all(crew.is_complete and not crew.nursery.is_importing for crew in crews),
            trouble=trouble,
            methods=self._watch.methods,
            shared_bytes=sum(map(self._store.shared_bytes, self._crews)),
            memory={
                device: (self._store.shared_bytes(device), crew.limit) for device, crew in self._crews.items()
            },
        )

    def _state(self, crews: list[Crew], awake: list[Crew]) -> str:
        if not awake:
            return "asleep" if all(crew.is_asleep for crew in crews) else "ready"
        if all(crew.is_down for crew in crews):
            falls_back = self._plan.falls_back or any(
                rules.fallback for rules in self._watch.methods.values()
            )
            return "degraded" if falls_back and not self._crews[CPU].is_down else "failed"
        if all(crew.is_starting for crew in awake):
            return "starting"
        is_short = any(not crew.is_starting and not crew.serving for crew in awake)
        return "degraded" if is_short or any(crew.trouble for crew in awake) else "ready"

    # Listening

    def _wait(self, seconds: float) -> None:
        poller, handlers = select.poll(), {}
        for descriptor, events, handler in self._sources():
            poller.register(descriptor, events)
            handlers[descriptor] = handler
        for descriptor, _ in poller.poll(max(0.0, seconds * 1000)):
            handlers[descriptor]()
        self._reap()  # Last, since it closes what the handlers use.

    def _sources(self) -> Iterator[tuple[int, int, Callable[[], object]]]:
        def of(wire: Wire, listen: Callable[[], None]) -> Iterator[tuple[int, int, Callable[[], object]]]:
            if not wire.ended:
                events = select.POLLIN | (select.POLLOUT if wire.backlog else 0)
                yield wire.socket.fileno(), events, lambda: (wire.flush(), listen())  # type: ignore[func-returns-value]

        yield self._signals, select.POLLIN, partial(os.read, self._signals, 4096)
        if self._closed_at is None:
            yield self._door.fileno(), select.POLLIN, self._admit
        for caller in self._callers.all:
            yield from of(caller.wire, partial(self._listen, caller))
        for nursery in self._nurseries:
            if nursery.wire is not None:
                yield from of(nursery.wire, nursery.listen)
        for crew, member in self._members():
            if not self._callers.are_behind:
                yield from of(member.wire, partial(self._watch.listen, crew, member))
                for pipe in member.pipes:
                    yield pipe, select.POLLIN, partial(self._watch.read_output, member, pipe)
        for socket in self._store.sockets():
            yield socket.fileno(), select.POLLIN, partial(self._store.serve, socket)

    def _admit(self) -> None:
        while True:
            try:
                knock, descriptors = receive_with_descriptors(self._door)
            except BlockingIOError:
                return
            if not knock:
                self._close(at_once=True)
                return
            for descriptor in descriptors:
                self._callers.all.append(Caller(adopt(descriptor), is_owner=False))

    def _listen(self, caller: Caller) -> None:
        try:
            self._obey(caller)
        except Exception:
            if caller.is_owner:
                raise
            traceback.print_exc()  # What another program has garbled costs only its own connection.
            caller.wire.ended = True
        if caller.wire.ended:
            self._callers.all.remove(caller)
            caller.close()
            if caller.is_owner:
                self._close(at_once=True)

    def _obey(self, caller: Caller) -> None:
        for message, descriptors in caller.wire.receive():
            if isinstance(message, Hello):
                caller.arena = descriptors[0]
            elif isinstance(message, Close) and caller.is_owner:
                self._close(message.at_once)
            elif isinstance(message, ExpectTimeout):
                self._expect_timeout(message.seconds)
            elif isinstance(message, Interrupt):
                for _, member in self._members():
                    if member.number == message.worker:
                        self._watch.interrupt(member, (caller.number, message.ticket))
            elif isinstance(message, Need):
                self._crews[message.device].wake()
            elif isinstance(message, Refresh):
                caller.refreshed, self._is_awaited = message.number, True
                for crew in self._crews.values():
                    if message.restart:
                        crew.restart()
                    if not crew.is_fallback:
                        crew.wake()

    def _expect_timeout(self, seconds: float) -> None:
        self._nap = min(self._nap, max(seconds, _SHORTEST_NAP))
        self._watch.expect_timeout(seconds)

    def _reap(self) -> None:
        for pid, code in _dead_children():
            for crew in [crew for crew in self._crews.values() if crew.nursery.pid == pid]:
                may_go_on = crew.nursery.bury(code, closing=self._closed_at is not None)
                for member in list(crew.members):
                    if not member.pid:
                        member.is_accounted_for |= may_go_on
                        self._watch.bury(crew, member, None)
            for crew, member in self._members():
                if member.pid == pid:
                    self._watch.bury(crew, member, code)

    # Closing

    def _close(self, at_once: bool) -> None:
        if self._closed_at is None:
            self._closed_at = time.monotonic()
            for crew in self._crews.values():
                crew.nursery.kill()
                crew.dismiss_all()
                for member in crew.having(LEAVING):
                    member.kill_at = min(member.kill_at or math.inf, self._closed_at + EXIT_SECONDS)
        for _, member in self._members() if at_once else ():
            member.kill()

    def _is_finished(self) -> bool:
        if self._closed_at is None:
            return False
        is_empty = not self._members() and not any(nursery.pid for nursery in self._nurseries)
        return is_empty or time.monotonic() > self._closed_at + _LONGEST_CLOSE

    def _finish(self) -> None:
        """Reaps what the workers had started, and hands over their last output."""
        for caller in self._callers.all:
            while (
                caller.is_owner and caller.wire.backlog and caller.wire.wait(select.POLLOUT, _LONGEST_CLOSE)
            ):
                caller.wire.flush()
        deadline = time.monotonic() + _LONGEST_NAP
        with contextlib.suppress(ChildProcessError):
            while time.monotonic() < deadline:
                if not os.waitpid(-1, os.WNOHANG)[0]:
                    time.sleep(0.002)


def _dead_children() -> Iterator[tuple[int, int]]:
    with contextlib.suppress(ChildProcessError):
        while (found := os.waitpid(-1, os.WNOHANG))[0]:
            yield found[0], os.waitstatus_to_exitcode(found[1])


def _find_devices(plan: Plan) -> tuple[str, ...]:
    """Asking the driver takes a while, which is why the caller leaves it to this process."""
    if isinstance(plan.devices, tuple):
        return plan.devices
    from oakum.devices.machine import describe

    gpus = tuple(f"cuda:{index}" for index in range(len(describe().cards)))
    return (gpus if plan.devices == "all" else gpus[:1]) or (CPU,)
