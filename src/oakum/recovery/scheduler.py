"""One fair queue for every guard in the process: slots, declared costs, and each device's gate.

A request gets its slot, its bytes and its way through the gate in one step, so nobody holds one while
waiting for another. ``running`` is the only record of who holds what, and every count is derived from it.
Ctrl-C can therefore land anywhere in this file: calling ``release`` again always puts things right.

The lock would be a fifth of a guarded call's cost, so a request that meets no queue does without it. That is
safe because the interpreter changes threads only after a call or in a loop, and because scans work on a copy.
"""

import itertools
import os
from collections import OrderedDict
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol

from oakum.core.locks import new_lock
from oakum.devices.device import Device


class Cap(Protocol):
    @property
    def count(self) -> int: ...


Seat = tuple[Device, Cap | None]
"""A device, and the slots to take there if any."""


class Request:
    cost = 0
    """Bytes of a GPU that it will need."""
    alone = False
    """Whether it needs the device to itself."""
    crowded = False
    """Set whenever it shares its device."""
    guest_on: Device | None = None
    """Where its caller is seated. There it needs only a slot, and is no further load or company."""
    number = 0
    """Its place in the queue, which it keeps if it comes back."""
    lane: object = None
    wake: Callable[[], object] | None = None
    """Called under the lock when it is admitted from the queue, possibly twice."""
    is_being_woken = False


running: dict[Request, Seat] = {}
room: dict[Device, int] = {}
"""The bytes that declared costs may add up to. A lone request is admitted whatever its cost."""

# Requests for the same seats share a lane. Only its first can be admitted, so a long queue costs nothing.
_lanes: dict[object, OrderedDict[Request, tuple[Seat, ...]]] = {}
_deciding = 0  # Above 0 while ``ask`` chooses a seat for a request that is in no lane.
_numbers = itertools.count(1)
_last_chosen: dict[Device, int] = {}
# Reentrant, because a signal handler or a finalizer may make a guarded call.
_lock = new_lock()


def admit_if_idle(request: Request, seat: Seat) -> bool:
    """The short way in, for when nothing at all is running or waiting."""
    if running or _lanes or _deciding:
        return False
    running[request] = seat
    return True


def ask(request: Request, seats: tuple[Seat, ...]) -> Seat | None:
    """Admits the request to one of ``seats``, or else queues it. Asking again changes what it waits for."""
    global _deciding
    with _lock:
        if request in running:
            return running[request]
        _deciding += 1
        try:
            if not _lanes and (chosen := _choose(request, seats, set())):
                _admit(request, chosen)
                return chosen
        finally:
            _deciding -= 1
        _leave_lane(request)
        request.number = request.number or next(_numbers)
        request.lane = (seats, request.alone, request.cost > 0, request.guest_on)
        _lanes.setdefault(request.lane, OrderedDict())[request] = seats
        _dispatch()
        return running.get(request)


def withdraw(request: Request) -> Seat | None:
    """Takes the request out of the queue. Returns its seat if it was admitted first."""
    with _lock:
        if request in running:
            return running[request]
        release(request)
        return None


def release(request: Request) -> None:
    """Gives up whatever the request holds or waits for. It is safe to repeat."""
    if not _lanes:
        running.pop(request, None)
        return
    with _lock:
        running.pop(request, None)
        _leave_lane(request)
        # Its waker will go on. Were a whole queue to refuse its seats, this would recurse once for each.
        if not request.is_being_woken:
            _dispatch()


def share(request: Request) -> None:
    """Lets others onto the device of a request that has been running alone."""
    with _lock:
        request.alone = False
        _dispatch()


def paused() -> AbstractContextManager[object]:
    """A block in which no other thread is admitted or leaves."""
    return _lock


def is_waiting(request: Request) -> bool:
    return request.lane is not None and request not in running


def seated() -> list[tuple[Request, Seat]]:
    return list(running.copy().items())


def note_company(request: Request, device: Device) -> None:
    """Resets ``crowded`` to whether anybody else is on the device now."""
    with _lock:
        request.crowded = any(other is not request for other in _occupants(device))


def _occupants(device: Device) -> list[Request]:
    return [other for other, seat in seated() if seat[0] is device and other.guest_on is not device]


def _leave_lane(request: Request) -> None:
    if (lane := _lanes.get(request.lane)) is not None:
        lane.pop(request, None)
    request.lane = None


def _dispatch() -> None:
    while request := _next_admitted():
        if (wake := request.wake) is not None:
            try:
                request.is_being_woken = True
                wake()
            finally:
                request.is_being_woken = False
        _leave_lane(request)


def _next_admitted() -> Request | None:
    """A finalizer that ends a ``with slots:`` block may dispatch at any point in here."""
    firsts = []
    for key, lane in _lanes.copy().items():
        for first in lane.items():
            firsts.append(first)
            break
        else:
            _lanes.pop(key, None)
    reserved: set[object] = set()
    for request, seats in sorted(firsts, key=lambda first: first[0].number):
        if request in running:  # An interrupt came between admitting it and waking it.
            return request
        if (seat := _choose(request, seats, reserved)) and request.lane is not None:
            _admit(request, seat)
            return request
    return None


def _choose(request: Request, seats: tuple[Seat, ...], reserved: set[object]) -> Seat | None:
    """The least loaded of the open seats. If there is none, what it awaits is reserved against later ones."""
    best, best_rank, awaited = None, None, set[object]()
    for seat in seats:
        device, slots = seat
        cost = request.cost if device.type != "cpu" else 0
        load = taken = promised = 0
        shut = False
        for other, (other_device, other_slots) in running.copy().items():
            if other_device is device:
                load += other.guest_on is not device
                taken += other_slots is slots
                promised += other.cost
                shut = shut or other.alone
        closed = slots is not None and taken >= slots.count
        if request.guest_on is device:
            cost = 0  # Whoever waits at the gate, or for bytes, may be waiting for its caller.
        else:
            closed = closed or shut or device in reserved or (slots is not None and seat in reserved)
        if closed or (request.alone and load):
            awaited.add(device if request.alone else seat)
        elif cost and ((device, "bytes") in reserved or (promised and promised + cost > room.get(device, 0))):
            awaited.update((seat, (device, "bytes")))
        else:
            rank = (device.type == "cpu", load, _last_chosen.get(device, 0))
            if best_rank is None or rank < best_rank:
                best, best_rank = seat, rank
    if best is None:
        reserved |= awaited
    return best


def _admit(request: Request, seat: Seat) -> None:
    if request.guest_on is not seat[0]:
        for other in _occupants(seat[0]):
            other.crowded = request.crowded = True
    _last_chosen[seat[0]] = next(_numbers)
    running[request] = seat


def _forget_other_threads() -> None:
    global _lock, _deciding
    _lock, _deciding = new_lock(), 0
    running.clear()
    _lanes.clear()


os.register_at_fork(after_in_child=_forget_other_threads)
