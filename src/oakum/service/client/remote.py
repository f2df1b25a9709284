"""``connect``."""

import math
import os
import select
import time
from typing import Any

from oakum.core.errors import DeadlineExceeded, Unavailable
from oakum.service import greeting, health, status
from oakum.service.address import read_path
from oakum.service.client.client import Client
from oakum.service.client.connection import Connection
from oakum.service.client.handle import Handle
from oakum.service.client.origin import Server
from oakum.service.client.session import Session

_RETRY_SECONDS = 0.05


def connect(path: str | os.PathLike[str]) -> Client[..., Any]:
    """A client of the ``oakum serve`` at that socket, with the methods of a ``Service``::

        classify = oakum.connect("/run/model.sock")
        labels = classify(batch)

    It connects at its first call, again in each forked child, and again after the server has been restarted.
    So it can be made at import, before the server is up. While there is none, a call raises ``Unavailable``:
    at once, or when its ``wait`` is over.
    """
    return Remote(read_path(path))


class Remote(Client[..., Any]):
    def __init__(self, path: str) -> None:
        super().__init__(Handle(path, lambda: Server(path)))
        self._handle.start(may_be_importing=True)

    def __reduce__(self) -> tuple[Any, ...]:
        return (
            connect,
            (self._handle.name,),
            {name: each for name, each in vars(self).items() if name != "_handle"},
        )

    def _look(self) -> tuple[health.Health, status.Page | None]:
        """With no answer the state is ``closed``, and ``last_fault`` says why."""
        session = self._handle.start()
        connection = session.connection
        try:
            if session.refusal is not None:
                raise Unavailable(session.refusal)
            page = connection and not connection.wait(select.POLLRDHUP, 0) and connection.page
            if not page or page.silence() > greeting.PATIENCE:
                connection, page = None, Server(session.name).read_page()
        except Unavailable as error:
            fault = health.LastFault("unreachable", time.time(), None, str(error))
            return health.without_workers("closed", fault), None
        return health.read(page, connection.unread() if connection else 0), page

    def _reach(self, session: Session, limit: float | None, may_wait: bool) -> Connection:
        deadline = time.monotonic() + (math.inf if limit is None else limit)
        while True:
            try:
                return session.connect()
            except greeting.NotYet as error:
                if not may_wait:
                    raise Unavailable(str(error)) from None
                if time.monotonic() >= deadline:
                    raise DeadlineExceeded(f"Nothing was serving after {limit:g} s. {error}") from None
            time.sleep(_RETRY_SECONDS)
