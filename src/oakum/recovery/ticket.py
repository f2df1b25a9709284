"""A thread's side of the scheduler: waiting for a seat, and using the one that it already holds."""

import sys
import time
from concurrent.futures import CancelledError
from contextvars import ContextVar
from functools import partial
from queue import Empty, SimpleQueue
from threading import TIMEOUT_MAX, get_ident

from oakum.core.errors import Busy
from oakum.devices.device import Device
from oakum.recovery import scheduler
from oakum.recovery.scheduler import Cap, Request, Seat

# A running call may itself be waiting for one that is queued behind the gate, or for the one that wants to be
# alone. So the gate opens again after each of these spells, and after the last the call stops waiting.
_SPELLS_WAITING_TO_BE_ALONE = (1.0, 2.0, 4.0, 8.0, 15.0)

# How long a nested call waits for another device before it suspects a cycle.
_GRACE_SECONDS = 0.25

#: The ``with slots:`` blocks of this task, and of the task that started it, as ``gather`` does.
task_blocks: ContextVar[tuple["Ticket", ...]] = ContextVar("oakum.blocks", default=())


class Ticket(Request):
    thread: int | None = None
    """The owner. A context variable would not do, because other threads inherit those."""
    task: object = None
    """Also the owner, for a hold that can span an ``await``."""
    default_slots: Cap | None = None
    """Taken where the user has set no cap."""
    nested = False
    host: "Ticket | None" = None
    """The enclosing call whose seat it shares."""
    lent: tuple[tuple["Ticket", Seat], ...] = ()
    cancelled = False
    _wakeups: SimpleQueue[None] | None = None

    def sit(self, seats: tuple[Seat, ...], timeout: float | None) -> Device | None:
        """Takes one of ``seats``, or shares its caller's. After ``timeout`` it returns None, still queued."""
        self.thread = get_ident()
        if len(seats) == 1 and scheduler.admit_if_idle(self, seats[0]):
            return seats[0][0]
        held = [(ticket, seat) for ticket, seat in held_by_caller() if ticket is not self]
        if held:
            return self._sit_nested(seats, timeout, held)
        seat = scheduler.ask(self, seats) or self._wait_for_others(seats, timeout)
        return seat[0] if seat else None

    def _sit_nested(
        self, seats: tuple[Seat, ...], timeout: float | None, held: list[tuple["Ticket", Seat]]
    ) -> Device | None:
        self.nested = True
        hosts = {device: ticket for ticket, (device, _) in reversed(held)}
        capped = {device for ticket, (device, slots) in held if slots not in (None, ticket.default_slots)}
        for device, slots in seats:
            if device in capped or (device in hosts and slots is None):
                scheduler.release(self)
                self.host = hosts[device]
                return device
        # A caller that has no slot has none to share, and must not lift this call's cap.
        self.guest_on = next((device for device, _ in seats if device in hosts), None)
        grace = _GRACE_SECONDS if timeout is None else min(timeout, _GRACE_SECONDS)
        seat = scheduler.ask(self, seats) or self._wait(grace)
        if seat is None and grace != timeout:
            self._lend_seats_after(min(_order(device) for device, _ in seats), held)
            seat = self._wait_for_others(seats, None if timeout is None else timeout - grace)
        if seat is None:
            return None
        self.host = hosts.get(seat[0])
        return seat[0]

    def sit_alone(self) -> bool:
        """Trades its seat for the whole device. If that takes too long, it gets an ordinary seat again."""
        seats = (scheduler.running[self],)
        for spell in _SPELLS_WAITING_TO_BE_ALONE:
            scheduler.release(self)
            self.alone = True
            # The first time it goes ahead of everything queued, as a call that had already been admitted.
            self.number = -1 if spell == _SPELLS_WAITING_TO_BE_ALONE[0] else 0
            if scheduler.ask(self, seats) or self._wait(spell) or scheduler.withdraw(self):
                return True
        self.alone = False
        self.sit(seats, None)
        return False

    def cancel(self) -> None:
        """From any thread. It ends the owner's wait, and any later one."""
        self.cancelled = True
        if self._wakeups is not None:
            self._wakeups.put(None)

    def stand(self) -> None:
        """Gives up its seat or its place in the queue. It is safe to repeat."""
        scheduler.release(self)
        while self.lent:
            ticket, seat = self.lent[0]
            try:
                if scheduler.ask(ticket, (seat,)) is None:
                    ticket._wait(None, cancellable=False)  # It is in the middle of an attempt.
            except BaseException:
                self.lent = ()  # Whoever pressed Ctrl-C does not want to wait again.
                scheduler.withdraw(ticket)
                raise
            self.lent = self.lent[1:]

    def _lend_seats_after(self, first: float, held: list[tuple["Ticket", Seat]]) -> None:
        """Threads that hold and await devices in one order cannot wait for each other in a circle."""
        later = [(ticket, seat) for ticket, seat in held if _order(seat[0]) > first]
        self.lent += tuple(sorted(later, key=lambda lent: _order(lent[1][0])))
        for ticket, _ in later:
            scheduler.release(ticket)

    def _wait_for_others(self, seats: tuple[Seat, ...], timeout: float | None) -> Seat | None:
        """Raises ``Busy`` rather than wait without end for tasks that need this very thread to finish."""
        if timeout is None or timeout >= TIMEOUT_MAX:
            mine = [seat for ticket, seat in _held_by_thread() if ticket is not self]
            if all(
                slots is not None and mine.count((device, slots)) >= slots.count for device, slots in seats
            ):
                device, slots = seats[0]
                raise Busy(
                    f"Other tasks of this thread hold all of {slots!r} on {device}, so waiting here would "
                    "stop them for good. In asynchronous code, await a guarded function's acall().",
                    device=device,
                )
        return self._wait(timeout)

    def _wait(self, timeout: float | None, *, cancellable: bool = True) -> Seat | None:
        wakeups = self._wakeups = SimpleQueue[None]()
        self.wake = partial(wakeups.put, None)
        deadline = time.monotonic() + (TIMEOUT_MAX if timeout is None else timeout)
        while (seat := scheduler.running.get(self)) is None and (left := deadline - time.monotonic()) > 0:
            if self.cancelled and cancellable:
                raise CancelledError
            try:
                wakeups.get(timeout=min(left, 3600))
            except Empty:
                continue
        return seat


def held_by_caller() -> list[tuple[Ticket, Seat]]:
    """The seats of the guarded calls, and ``with slots:`` blocks, that this code is running inside."""
    return [held for held in _held_by_thread() if held[0].task is None or held[0] in task_blocks.get()]


def _held_by_thread() -> list[tuple[Ticket, Seat]]:
    thread = get_ident()
    return [
        (ticket, seat)
        for ticket, seat in scheduler.seated()
        if isinstance(ticket, Ticket) and ticket.thread == thread
    ]


def current_task() -> object:
    asyncio = sys.modules.get("asyncio")
    return asyncio.current_task() if asyncio and asyncio._get_running_loop() else None


def _order(device: Device) -> float:
    return float("inf") if device.type == "cpu" else device.index
