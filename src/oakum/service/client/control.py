"""What a ``Service`` and a client of ``oakum serve`` have beyond the ways to call."""

import time
from typing import Self

from oakum.core.errors import DeadlineExceeded, Unavailable
from oakum.service import protocol, status
from oakum.service.client.connection import Connection
from oakum.service.client.origin import Owner
from oakum.service.client.request import BlockingRequest
from oakum.service.client.session import Session
from oakum.service.client.view import View
from oakum.service.health import Health
from oakum.service.times import seconds
from oakum.service.transport.channel import File


class Controls(View):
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
            if request.outcome is None and request.connection is not None:
                session.withdraw(request)
        if request.outcome is not None:
            request.outcome.read()
        elif not was_settled:
            what = "The next version of " * isinstance(message, protocol.Reload) + session.name
            raise DeadlineExceeded(f"{what} was not ready after {limit:g} s, and is still loading.")
        return self

    def _reach(self, session: Session, limit: float | None, may_wait: bool) -> Connection | None:
        """None if the session is to hold the request."""
        return None if isinstance(session.origin, Owner) else session.connect()
