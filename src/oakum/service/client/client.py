"""``Client``: views of a service, and its controls."""

import math
import time
import uuid
from typing import Any, Self

from msgspec.structs import replace

from oakum.core.counts import whole_number
from oakum.core.errors import DeadlineExceeded, Unavailable
from oakum.service import protocol, status
from oakum.service.client.annotations import P, R
from oakum.service.client.calls import Calls
from oakum.service.client.connection import Connection
from oakum.service.client.origin import Owner
from oakum.service.client.request import BlockingRequest
from oakum.service.client.session import Session
from oakum.service.health import Health
from oakum.service.protocol import LONGEST_METHOD, MOST_PRIORITY, Extras
from oakum.service.times import seconds
from oakum.service.transport.channel import File

LONGEST_ID = 200

_UNCHANGED: Any = object()


class Client(Calls[P, R]):
    """What ``connect``, ``method`` and ``options`` return. A ``Service`` is one too. Safe from any thread.

    A view shares everything but its method and options with the client that it came from.
    """

    _is_view = False

    def method(self, name: str) -> "Client[..., Any]":
        """A view that calls this method of what ``load`` returned."""
        if not (isinstance(name, str) and name.strip().isidentifier()):
            raise ValueError(f"method needs the name of a method, not {name!r:.80}.")
        if len(name.encode()) > LONGEST_METHOD:
            raise ValueError(f"A method's name can have at most {LONGEST_METHOD} bytes.")
        return self._view(_method=name.strip())

    def options(
        self,
        *,
        timeout: float | None = _UNCHANGED,
        wait: float | None = _UNCHANGED,
        priority: int = _UNCHANGED,
        request_id: str | None = _UNCHANGED,
    ) -> "Client[P, R]":
        """A view with another ``timeout`` for running, or ``wait`` for queueing. None is no limit.

        A higher ``priority`` goes first, from -1000 to 1000. ``request_id`` is on its requests' log records,
        events and errors, in place of one that is made.
        """
        view = self._view()
        if timeout is not _UNCHANGED:
            view._timeout = seconds("timeout", timeout) or math.inf
        if wait is not _UNCHANGED:
            limit = seconds("wait", wait, may_be_zero=True)
            view._wait = math.inf if limit is None else limit
        if priority is not _UNCHANGED:
            priority = whole_number("priority", priority, -MOST_PRIORITY, MOST_PRIORITY)
            view._extras = replace(view._extras or Extras(), priority=priority)
        if request_id is not _UNCHANGED:
            view._extras = replace(view._extras or Extras(), request_id=read_id(request_id))
        return view

    def reload(self, timeout: float | None = None) -> Self:
        """Makes the next version, from the code on disk now and with new shared weights, and waits for it."""
        return self._await(protocol.Reload(0, None), [], timeout)

    def wait_ready(self, timeout: float | None = None) -> Self:
        """Waits for every worker and standby, waking the service if it is asleep.

        It raises ``Unavailable``, caused by the error, if ``load`` keeps failing, and ``DeadlineExceeded``
        once ``timeout`` has passed. A client of ``oakum serve`` first waits for a server to be there.
        """
        return self._await(protocol.AwaitReady(0, False), [], timeout)

    def restart(self, timeout: float | None = None) -> Self:
        """Replaces every worker and standby in turn, and then does as ``wait_ready``.

        Requests go on being answered. The code and the shared weights stay. A failed service tries again.
        """
        return self._await(protocol.AwaitReady(0, True), [], timeout)

    def close(self, timeout: float | None = None) -> None:
        """Takes no more requests, and finishes those that it has. After ``timeout`` they get ``Unavailable``.

        A ``Service`` returns when its processes have gone. In a forked child, and for a client of
        ``oakum serve``, it only disconnects.
        """
        self._handle.close(seconds("timeout", timeout, may_be_zero=True))

    def health(self) -> Health:
        """The whole service's state and counts. It never wakes the service."""
        return self._look()[0]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close(0 if kind is not None and issubclass(kind, KeyboardInterrupt) else None)

    def __repr__(self) -> str:
        name = ".".join(filter(None, [self._handle.name, self._method]))
        return f"<view of {name}>" if self._is_view else self._describe()

    def _describe(self) -> str:
        return f"<client of {self._handle.name}>"

    def _view(self, **changes: object) -> Self:
        view = object.__new__(type(self))
        vars(view).update(vars(self), _is_view=True, **changes)
        return view

    def _look(self) -> tuple[Health, status.Page | None]:
        raise NotImplementedError

    def _await(
        self, message: protocol.AwaitReady | protocol.Reload, files: list[File], timeout: float | None
    ) -> Self:
        limit, session = seconds("timeout", timeout, may_be_zero=True), self._handle.start()
        session.refuse_to_block()
        if session.refusal is not None:
            raise Unavailable(session.refusal)
        request, began = BlockingRequest(), time.monotonic()
        request.message, request.files = message, files
        only_waits = isinstance(message, protocol.AwaitReady) and not message.restarts
        try:
            connection = session.connection or self._reach(session, limit if only_waits else 0, only_waits)
            was_settled = (
                only_waits and connection and connection.page and connection.page.summary().is_settled
            )
            session.send(request, connection)
            if limit is None:
                session.wait(request, request.is_over)
            else:
                session.give_up_reading()
                request.is_over(max(0.0, began + limit - time.monotonic()))
        finally:
            is_for_a_successor = only_waits and not isinstance(session.origin, Owner)
            if request.outcome is None and (request.connection is not None or is_for_a_successor):
                session.withdraw(request)
        if request.outcome is not None:
            request.outcome.read()
        elif not was_settled or request.server is not None:  # The one that was settled has gone.
            what = "The next version of " * isinstance(message, protocol.Reload) + session.name
            raise DeadlineExceeded(f"{what} was not ready after {limit:g} s, and is still loading.")
        return self

    def _reach(self, session: Session, limit: float | None, may_wait: bool) -> Connection | None:
        """None if the session is to hold the request."""
        return None if isinstance(session.origin, Owner) else session.connect()


def read_id(value: object) -> str | None:
    """It goes into logs and headers as it is, so it must be one short line."""
    text = str(value).strip() if isinstance(value, str | int | uuid.UUID) else ""
    if value is not None and not (0 < len(text) <= LONGEST_ID and text.isprintable()):
        raise ValueError(
            f"request_id must be printable text of at most {LONGEST_ID} letters, not {value!r:.80}."
        )
    return text or None
