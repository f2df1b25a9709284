"""A request, as its worker has it."""

import math
import pickle
from collections.abc import Callable
from typing import Any

from oakum.recovery.batches import Arguments
from oakum.service.batching.merging import Traits
from oakum.service.board import Tickets
from oakum.service.protocol import STREAM_WINDOW, Run, request_id
from oakum.service.transport.blocks import too_many_files
from oakum.service.transport.channel import File
from oakum.service.transport.inbox import Inbox

UNANSWERED: Any = object()
# As a number, which bytes are searched for several times as fast.
_GLOBAL = pickle.STACK_GLOBAL[0]


class Request:
    # Defaults are on the class, so that an ordinary request does not spend time setting them.
    traits: Traits = None  # type: ignore[assignment]
    """For a batched method, once it has been examined."""
    entry: Any = UNANSWERED
    """The reply that its batch has given it, or the error that stops it from running."""
    arguments: Arguments | None = None
    """As they were sent, if they have been read and not used."""
    credit: float = STREAM_WINDOW
    """How many items its stream may have sent in all."""
    fit: Callable[[Arguments, bool], Arguments] | None = None
    """Converts plain arguments."""
    is_closed = is_plain = _is_form = False
    priority = 0
    deadline: float | None = None

    def __init__(self, order: Run, arena: File | None, inbox: Inbox, tickets: Tickets) -> None:
        self._tickets = tickets
        if extras := order.extras:
            self.priority, self.is_plain, self._is_form = extras.priority, extras.is_plain, extras.is_form
        self.order, self.ticket, self._arena, self._inbox = order, order.ticket, arena, inbox
        self.timeout = 0 if order.timeout == math.inf else math.ceil(order.timeout * 1e9)
        """In nanoseconds. 0 is none."""

    @property
    def id(self) -> str:
        return request_id(self.order.serial, self.order.extras)

    @property
    def levels(self) -> dict[str, int] | None:
        return self.order.extras.levels if self.order.extras else None

    def is_cancelled(self) -> bool:
        return self._tickets.is_cancelled(self.ticket)

    @property
    def names_code(self) -> bool:
        """False if its arguments are certainly plain data."""
        return type(parcel := self.order.parcel) is not bytes or self.is_plain or _GLOBAL in parcel

    def read_arguments(self) -> Arguments:
        """For code that only looks at them."""
        if self.arguments is None:
            if isinstance(parcel := self.order.parcel, bytes):
                self.arguments = pickle.loads(parcel)
            elif self._arena is None:
                raise too_many_files("The worker, for large arguments,")
            else:
                self.arguments = self._inbox.borrow(parcel, self._arena, "The request's arguments", self)
            if self.fit is not None:
                self.arguments = self.fit(self.arguments, self._is_form)
        return self.arguments

    def take_arguments(self) -> Arguments:
        """For an attempt, which may change them. The next one gets them afresh."""
        arguments, self.arguments = self.read_arguments(), None
        return arguments

    def close(self) -> None:
        """Before its client hears, and may reuse the block."""
        self.arguments, self.entry = None, UNANSWERED
        if self._arena is not None:
            self.traits = None  # type: ignore[assignment]
            self._inbox.end_loans(self)
