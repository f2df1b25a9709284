"""A cap on how many callers use each device at once."""

import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from oakum.core.counts import whole_number
from oakum.devices.device import usable
from oakum.recovery import scheduler
from oakum.recovery.ticket import Ticket, current_task, task_blocks


class _Hold(Ticket):
    """One ``with slots:`` block."""

    over = False
    watch: object = None

    def end(self, slots: "Slots", *_: object) -> None:
        self.stand()
        self.over, self.watch, self.task = True, None, None
        slots._holds.pop(self, None)


_upcoming = threading.local()


class _Exit:
    """An ``__exit__`` that frees the slot even if Ctrl-C arrives before its first line has run.

    A ``with`` statement fetches ``__exit__`` just before it calls ``__enter__``, and drops it when the block
    is over, however that came about. So the hold is made here, and it ends when that object goes.
    """

    def __get__(self, slots: "Slots | None", kind: type) -> Callable[..., None]:
        if slots is None:
            return Slots._end_latest
        hold = _upcoming.hold = _Hold()
        leave = partial(slots._end, hold)
        hold.watch = weakref.ref(leave, partial(hold.end, slots))
        return leave


class Slots:
    """Lets ``count`` callers use each GPU at once, first come, first served.

    Share one between guards that together must not crowd the card, and with code that is not a function::

        slots = oakum.Slots(2)

        @oakum.guard(slots=slots)
        def detect(photo): ...

        with slots:
            warm_up()

    The block takes a slot on the current device. Guarded calls inside it use that slot.
    """

    def __init__(self, count: int) -> None:
        self._count = whole_number("slots", count)
        self._holds: dict[_Hold, None] = {}
        self._is_shareable, self._was_used = True, False
        self._loan: Callable[[], _Loan | None] = lambda: None

    @property
    def count(self) -> int:
        """How many callers may use each GPU at once."""
        return self._count

    def __repr__(self) -> str:
        return f"Slots({self._count})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Slots, (self._count,)

    def __enter__(self) -> "Slots":
        hold = vars(_upcoming).pop("hold", None)
        if hold is None or hold.over:
            hold = _Hold()
        note_use(self)
        seat = (usable(None), self)
        try:
            self._holds[hold] = None
            hold.task = current_task()
            if hold.task is not None:
                task_blocks.set((*(block for block in task_blocks.get() if block.task is not None), hold))
            hold.sit((seat,), None)
        except BaseException:
            hold.end(self)
            raise
        return self

    __exit__ = _Exit()

    def _end(self, hold: _Hold, *_: object) -> None:
        if hold in self._holds:
            hold.end(self)
        else:
            self._end_latest()

    def _end_latest(self, *_: object) -> None:
        """For those who call ``__enter__`` and ``__exit__`` themselves, as ``ExitStack`` does."""
        owner = (threading.get_ident(), current_task())
        holds = [hold for hold in list(self._holds) if not scheduler.is_waiting(hold)]
        if not holds:
            raise RuntimeError(f"{self!r} was released more often than it was taken.")
        ([hold for hold in holds if (hold.thread, hold.task) == owner] or holds)[-1].end(self)


def make_private(count: int) -> Slots:
    """For an option that was given as a number, and so is nobody else's."""
    slots = Slots(count)
    slots._is_shareable = False
    return slots


def is_shareable(slots: Slots) -> bool:
    return slots._is_shareable


class _Loan:
    def __init__(self, service: str, exclusive: list[Slots]) -> None:
        self.service, self.exclusive = service, exclusive
        self.sent: list[Slots] = []

    def end(self) -> None:
        for slots in self.sent:
            slots._loan = lambda: None
        self.sent = []


def lend(sent: list[Slots], exclusive: list[Slots], service: str) -> Callable[[], None]:
    """They are that service's until the result is called or dropped. It counts them in another process.

    Those that are ``exclusive`` must not be used in this process either.
    """
    for slots in sent:
        if (other := slots._loan()) or (slots._was_used and slots in exclusive):
            raise ValueError(_cannot_share(slots, service, other.service if other else "this process"))
    loan = _Loan(service, exclusive)
    loan.sent = sent
    for slots in sent:
        slots._loan = weakref.ref(loan)
    return loan.end


def note_use(slots: Slots) -> None:
    if (loan := slots._loan()) and slots in loan.exclusive:
        raise ValueError(_cannot_share(slots, loan.service, "this process"))
    slots._was_used = True


def _cannot_share(slots: Slots, service: str, other: str) -> str:
    return (
        f"{slots!r} cannot be shared between the service {service} and {other}, because each counts its "
        "slots by itself. Give each a number, or serve both from one load."
    )
