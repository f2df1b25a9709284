"""``connect``."""

import math
import os
import threading
import time
from typing import Any, Self

from oakum.core.errors import DeadlineExceeded, Unavailable
from oakum.service.caller.connection import Connection
from oakum.service.caller.session import track
from oakum.service.calling import View
from oakum.service.health import Health, LastFault, WorkerHealth
from oakum.service.remote.address import read_path
from oakum.service.remote.channel import PATIENCE, ask_status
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
        self.path = path
        super().__init__(_Session(path))

    def health(self) -> Health:
        """The whole service's state and counts, by asking the server. It never wakes the service.

        With no answer the state is ``closed``, and ``last_fault`` says why.
        """
        try:
            self._session.refuse_if_closed()
            status = ask_status(self.path, after=self._session.flush())
        except Unavailable as error:
            fault = LastFault("unreachable", time.time(), None, str(error))
            return Health("closed", False, (), 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, fault)
        status["workers"] = tuple(WorkerHealth(**worker) for worker in status["workers"])
        status["last_fault"] = status["last_fault"] and LastFault(**status["last_fault"])
        return Health(**status)

    def wait_ready(self, timeout: float | None = None) -> Self:
        """Waits for a server to be there, and then does as ``Service.wait_ready``."""
        limit = seconds("timeout", timeout, may_be_zero=True)
        deadline = time.monotonic() + (math.inf if limit is None else limit)
        while True:
            try:
                connection = self._session.connect()
                break
            except Unavailable as error:
                # Of the reasons, only an absent server is cured by waiting.
                if not isinstance(error.__context__, FileNotFoundError | ConnectionRefusedError):
                    raise
                if time.monotonic() >= deadline:
                    raise DeadlineExceeded(f"Nothing was serving at {self.path} after {limit:g} s.") from None
            time.sleep(_RETRY_SECONDS)
        left = None if limit is None else max(0.0, deadline - time.monotonic())
        if not connection.refresh(restart=False, timeout=left):
            raise DeadlineExceeded(f"The service at {self.path} was still loading after {limit:g} s.")
        return self

    def close(self, timeout: float | None = None) -> None:
        """Finishes this client's requests, for at most ``timeout``, and disconnects. The service goes on."""
        self._session.close(seconds("timeout", timeout, may_be_zero=True))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close(0 if kind is not None and issubclass(kind, KeyboardInterrupt) else None)

    def __reduce__(self) -> tuple[Any, ...]:
        return connect, (self.path,)

    def __repr__(self) -> str:
        return f"<client of {self.path}>"


class _Session:
    """Replaces a connection that takes no more requests, because of a drain, a lost server or a fork."""

    def __init__(self, path: str) -> None:
        self.name = path
        self._latest: Connection | None = None
        self._tether: Tether | None = None
        self._is_closed = False
        self._locks: dict[int, threading.RLock] = {}  # By pid, since a fork may copy a held lock.

    @property
    def connection(self) -> Connection | None:
        latest = self._latest
        return latest if latest is not None and latest.exchange.dispatcher.refusal is None else None

    def refuse_if_closed(self) -> None:
        if self._is_closed:
            raise Unavailable(f"This client of {self.name} has been closed.")

    def flush(self) -> tuple[int, ...] | None:
        return self._tether.flush() if self.connection and self._tether else None

    def connect(self) -> Connection:
        lock = self._lock()
        if not lock.acquire(timeout=PATIENCE):
            raise Unavailable(f"The service at {self.name} did not answer in {PATIENCE:g} s.")
        try:
            self.refuse_if_closed()
            connection = self._latest = self.connection or self._open()
            return connection
        finally:
            lock.release()

    def close(self, timeout: float | None) -> None:
        with self._lock():
            self._is_closed = True
        if self._latest is not None:
            self._latest.close(timeout)

    def __del__(self) -> None:
        if connection := self.connection:
            connection.close_soon()

    def _lock(self) -> threading.RLock:
        return self._locks.setdefault(os.getpid(), threading.RLock())

    def _open(self) -> Connection:
        tether = Tether(self.name)
        try:
            connection = Connection(tether, tether.limits)
        except BaseException:
            tether.disown()
            raise
        self._tether = tether
        track(connection, tether)
        tether.start(connection)
        # Until it knows of the workers, a request with a short `wait` would find them all busy.
        connection.informed.wait(PATIENCE)
        return connection
