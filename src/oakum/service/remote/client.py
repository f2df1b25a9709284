"""``connect``."""

import math
import os
import time
import weakref
from typing import Any, Self

from oakum.core.errors import DeadlineExceeded, Unavailable
from oakum.core.locks import ProcessLock
from oakum.service.caller.connection import Connection
from oakum.service.caller.session import track
from oakum.service.calling import View
from oakum.service.health import Health, LastFault, WorkerHealth, without_workers
from oakum.service.remote.address import read_path
from oakum.service.remote.channel import PATIENCE, NotYet, ask_status
from oakum.service.remote.tether import Tether
from oakum.service.settings import seconds

_RETRY_SECONDS = 0.05


def connect(path: str | os.PathLike[str]) -> "Client":
    """A client of the ``oakum serve`` at that socket, with the calling methods of a ``Service``::

        classify = oakum.connect("/run/model.sock")
        labels = classify(batch)

    It connects at its first call, again in each forked child, and again after the server has been restarted.
    So it can be made at import, before the server is up. While there is none, calls raise ``Unavailable``.
    """
    return Client(read_path(path))


class Client(View):
    """What ``connect`` returns. Safe from any thread."""

    _session: "_Session"

    def __init__(self, path: str) -> None:
        super().__init__(_Session(path))

    def health(self) -> Health:
        """The whole service's state and counts, by asking the server. It never wakes the service.

        With no answer the state is ``closed``, and ``last_fault`` says why.
        """
        try:
            self._session.refuse_if_closed()
            status = ask_status(self._session.name, after=self._session.flush())
        except Unavailable as error:
            return without_workers("closed", LastFault("unreachable", time.time(), None, str(error)))
        status["workers"] = tuple(WorkerHealth(**worker) for worker in status["workers"])
        status["last_fault"] = status["last_fault"] and LastFault(**status["last_fault"])
        return Health(**status)

    def wait_ready(self, timeout: float | None = None) -> Self:
        """Waits for a server to be there, and then does as ``Service.wait_ready``."""
        limit = seconds("timeout", timeout, may_be_zero=True)
        deadline = time.monotonic() + (math.inf if limit is None else limit)
        while True:
            try:
                connection = self._session.reach()
                break
            except NotYet as error:
                if time.monotonic() >= deadline:
                    raise DeadlineExceeded(f"Nothing was serving after {limit:g} s. {error}") from None
            time.sleep(_RETRY_SECONDS)
        left = None if limit is None else max(0.0, deadline - time.monotonic())
        if not connection.refresh(restart=False, timeout=left):
            raise DeadlineExceeded(
                f"The service at {self._session.name} was still loading after {limit:g} s."
            )
        return self

    def close(self, timeout: float | None = None) -> None:
        """Finishes this client's requests, for at most ``timeout``, and disconnects. The service goes on."""
        self._session.close(seconds("timeout", timeout, may_be_zero=True))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close(0 if kind is not None and issubclass(kind, KeyboardInterrupt) else None)

    def __reduce__(self) -> tuple[Any, ...]:
        return connect, (self._session.name,)

    def __repr__(self) -> str:
        return f"<client of {self._session.name}>"


class _Session:
    """Replaces a connection that takes no more requests, because of a drain, a lost server or a fork."""

    def __init__(self, path: str) -> None:
        self.name = path
        self._latest: tuple[Connection, Tether] | None = None
        self._informed_by = 0.0
        self._unfinished: weakref.WeakSet[Connection] = weakref.WeakSet()
        self._is_closed = False
        self._lock = ProcessLock()

    @property
    def connection(self) -> Connection | None:
        connection = self._usable()
        return connection if connection is not None and connection.informed.is_set() else None

    def refuse_if_closed(self) -> None:
        if self._is_closed:
            raise Unavailable(f"This client of {self.name} has been closed.")

    def flush(self) -> tuple[int, ...] | None:
        return self._latest[1].flush() if self._latest and self._usable() else None

    def connect(self) -> Connection:
        try:
            return self.reach()
        except NotYet as error:
            raise Unavailable(str(error)) from None

    def reach(self) -> Connection:
        lock = self._lock.here
        if not lock.acquire(timeout=PATIENCE):
            raise NotYet(f"The service at {self.name} did not answer in {PATIENCE:g} s.")
        try:
            self.refuse_if_closed()
            connection = self._usable() or self._open()
        finally:
            lock.release()
        # Until it knows of the workers, a request with a short `wait` would find them all busy.
        connection.informed.wait(max(0.0, self._informed_by - time.monotonic()))
        return connection

    def close(self, timeout: float | None) -> None:
        with self._lock.here:
            self._is_closed = True
        self._retire()
        began = time.monotonic()
        for connection in list(self._unfinished):  # Earlier ones may be draining still.
            connection.close(timeout and max(0.0, timeout - (time.monotonic() - began)))

    def __del__(self) -> None:
        self._retire()

    def _usable(self) -> Connection | None:
        if (latest := self._latest) is None:
            return None
        connection, tether = latest
        return (
            connection
            if connection.exchange.dispatcher.refusal is None and not tether.was_dropped()
            else None
        )

    def _retire(self) -> None:
        if self._latest is not None:
            self._latest[0].close_soon()

    def _open(self) -> Connection:
        self._retire()
        tether = Tether(self.name)
        try:
            connection = Connection(tether, tether.limits)
        except BaseException:
            tether.disown()
            raise
        track(connection, tether)
        tether.start(connection)
        self._unfinished.add(connection)
        self._informed_by, self._latest = time.monotonic() + PATIENCE, (connection, tether)
        return connection
