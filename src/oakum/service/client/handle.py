"""Ties a session's life to its users: it closes when they have gone, and a forked child gets its own."""

import atexit
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Callable

from oakum.core.errors import Unavailable
from oakum.core.locks import ProcessLock
from oakum.service import processes, status
from oakum.service.client.origin import Origin, Owner
from oakum.service.client.reader import Reader
from oakum.service.client.session import Session

_handles: "weakref.WeakSet[Handle]" = weakref.WeakSet()
# A reader's thread keeps it in here until it has ended, which may be after its handle has gone.
_readers: "weakref.WeakKeyDictionary[Session, weakref.ref[Reader]]" = weakref.WeakKeyDictionary()


class Handle:
    """A service or a client, its views and its streams refer to this, and the session's thread does not."""

    def __init__(self, name: str, make_origin: Callable[[], Origin]) -> None:
        """Nothing starts until ``start``, since workers may import the module that made their service."""
        self.name, self._make_origin = name, make_origin
        self.session: Session | None = None
        self.is_closed = False
        self._reader: Reader | None = None
        self._lock = ProcessLock()
        _handles.add(self)

    def start(self, *, may_be_importing: bool = False) -> Session:
        with self._lock.here:
            if self.session is None:
                if self.is_closed:
                    raise Unavailable(f"{self.name} has been closed.")
                if not may_be_importing and is_imported_by_a_service():
                    raise RuntimeError(
                        f"{self.name} was called while a service's worker was importing a module, so each "
                        "worker could start another service. Call it from a function, pass the request as "
                        "warmup, or move load to a module of its own."
                    )
                self._open(self._make_origin())
                del self._make_origin
            assert self.session is not None
            return self.session

    def close(self, timeout: float | None) -> None:
        """Drains for at most ``timeout``, and waits until every process has gone."""
        self.is_closed = True
        if self.session is not None and self._reader is not None:
            _close(self.session, self._reader, timeout, threading.get_ident())

    def __del__(self) -> None:
        # By the program's last collection, all have been closed and the modules have gone.
        if self.session is not None and self._reader is not None and self.session.refusal is None:
            _close_soon(self.session, self._reader)

    def _open(self, origin: Origin) -> None:
        session = Session(origin)
        self._reader = Reader(session)
        session.run_reader = weakref.WeakMethod(self._reader.start)
        _readers[session] = weakref.ref(self._reader)
        if isinstance(origin, Owner):
            session.connect()
        self.session = session

    def _start_afresh(self) -> None:
        if (old := self.session) is not None and old.refusal is None:
            self._open(old.origin)


def is_imported_by_a_service() -> bool:
    """Whether a worker or a template is running the body of a module, however indirectly."""
    return processes.role is not None and any(
        frame.f_code.co_name == "<module>" and "__file__" in frame.f_globals
        for frame, _ in traceback.walk_stack(None)
    )


def summaries() -> list[status.Summary]:
    """Of each service that this process is connected to."""
    connections = [each for session in list(_readers) for each in list(session.connections.values())]
    return [connection.page.summary() for connection in connections if connection.page is not None]


def _close_soon(session: Session, reader: Reader) -> None:
    """For finalizers too, so it takes no lock."""
    session.refusal = session.refusal or f"{session.name} has been closed."
    reader.is_closing = True
    if session.poller is None:
        session.end()
    session.wake()


def _close(session: Session, reader: Reader, timeout: float | None, closer: int) -> None:
    reader.is_bounded = reader.is_bounded or timeout is not None
    if not session.may_block():  # The reader finishes closing, and the program's exit waits for it.
        _close_soon(session, reader)
        return
    reader.closer = closer
    session.give_up_reading()
    _close_soon(session, reader)
    try:
        if session.ended.wait(timeout):
            return
    except BaseException:
        session.soon(reader.abort)
        raise
    session.soon(reader.abort)
    session.ended.wait()


def _close_all() -> None:
    was_interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
    pairs = [(session, reader) for session, found in list(_readers.items()) if (reader := found())]
    for session, reader in pairs:
        _close_soon(session, reader)
    for session, reader in pairs:
        _close(session, reader, 0 if was_interrupted else None, 0)


def _start_afresh() -> None:
    """In a forked child, where the readers are gone and any lock may be held."""
    sessions = list(_readers)
    _readers.clear()
    for session in sessions:
        if not session.ended.is_set():
            session.origin = session.origin.for_fork()
    for handle in list(_handles):
        handle._start_afresh()
    for session in sessions:
        session.disinherit()


atexit.register(_close_all)
os.register_at_fork(after_in_child=_start_afresh)
