"""The processes that use the service, and what they are told."""

import contextlib
import itertools
import os
import socket
import time

from oakum.core import memfd
from oakum.core.events import Event
from oakum.service.messages import Attach, Departure, Link, Problem, Status, Update
from oakum.service.supervisor.member import Member
from oakum.service.wire import Wire, pair

# Above this, workers' output is left in their pipes, so a slow reader slows the writer and nothing is lost.
_MOST_BACKLOG = 4 << 20

_numbers = itertools.count(1)


class Caller:
    def __init__(self, stream: socket.socket, *, is_owner: bool) -> None:
        self.number = next(_numbers)
        self.wire = Wire(stream)
        self.arena: int | None = None
        self.is_owner = is_owner
        """The service ends when its owner goes."""
        self.refreshed = 0
        self.linked: dict[int, socket.socket] = {}
        """Each worker's end of its return."""
        self.departures: list[Departure] = []
        self.told: Status | None = None

    def link(self, member: Member) -> None:
        if self.arena is None or member.number in self.linked:
            return
        line, far_line = pair(socket.SOCK_SEQPACKET)
        back, far_back = pair(socket.SOCK_SEQPACKET)
        self.linked[member.number] = far_back
        with line, far_line, back, open(memfd.create("oakum-results"), "rb", 0) as results:
            far = [far_line.fileno(), far_back.fileno(), results.fileno()]
            member.wire.post(Attach(self.number), [*far, self.arena])
            offer = Link(member.number, member.pid, member.device, self.number)
            self.wire.post(offer, [line.fileno(), back.fileno(), *far, member.board_descriptor])

    def close(self) -> None:
        self.wire.close()
        for far_back in self.linked.values():
            # A caller that was dropped for stalling still has its end, and a worker may be waiting on it.
            with far_back, contextlib.suppress(OSError):
                far_back.shutdown(socket.SHUT_RDWR)
        if self.arena is not None:
            os.close(self.arena)


class Callers:
    def __init__(self, name: str) -> None:
        self.all: list[Caller] = []
        self._name = name
        self._events: list[Event] = []
        self._status: Status | None = None
        self._changed_at = 0

    @property
    def are_behind(self) -> bool:
        return any(caller.is_owner and caller.wire.backlog > _MOST_BACKLOG for caller in self.all)

    def relay(self, note: object) -> None:
        """Output, log records and events that belong to no request go to the owner."""
        for caller in self.all:
            if caller.is_owner:
                caller.wire.post(note)

    def emit(self, kind: str, device: str | None, reason: str, **details: object) -> None:
        self._events.append(Event(kind, time.time(), device, self._name, reason, details))

    def announce_departure(
        self, member: Member, problem: Problem | None, running: tuple[int, int] | None
    ) -> None:
        member.is_accounted_for = True
        guilty, ticket = running or (0, 0)
        for caller in self.all:
            if member.number in caller.linked:
                caller.linked.pop(member.number).close()
                caller.departures.append(
                    Departure(member.number, ticket * (caller.number == guilty), problem)
                )

    def update(self, status: Status, ready: list[Member], living: frozenset[int]) -> None:
        if status != self._status or self._events:
            self._status, self._changed_at = status, time.monotonic_ns()
        status = status._replace(is_shared=len(self.all) > 1, changed_at=self._changed_at)
        for caller in self.all:
            if caller.arena is None:
                continue
            for member in ready:
                caller.link(member)
            own = status._replace(refreshed=caller.refreshed)
            if own != caller.told or caller.departures or self._events:
                caller.wire.post(Update(own, caller.departures, self._events, living))
                caller.told, caller.departures = own, []
        self._events = []
