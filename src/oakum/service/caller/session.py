"""Ties a connection's life to its users: it closes when they have gone, and a forked child gets its own."""

import atexit
import os
import socket
import sys
import weakref

from oakum.core.errors import Unavailable
from oakum.core.locks import new_lock
from oakum.service.caller.connection import Connection
from oakum.service.caller.dispatcher import Limits
from oakum.service.caller.origin import Origin, Source
from oakum.service.messages import Status

_lock = new_lock()
_sessions: "weakref.WeakSet[Session]" = weakref.WeakSet()
# A connection's thread keeps it in here until it has ended, which may be after its session has gone.
_connections: "weakref.WeakKeyDictionary[Connection, Source]" = weakref.WeakKeyDictionary()


class Session:
    """The service, its views and its streams refer to this, and the connection's thread does not."""

    is_dormant = False

    def __init__(self, origin: Origin, limits: Limits) -> None:
        self.name = limits.name
        self.connection: Connection | None = None
        self.is_closed = False
        self._origin, self.limits = origin, limits
        _sessions.add(self)

    def connect(self) -> Connection:
        with _lock:
            if self.connection is None:
                if self.is_closed:
                    raise Unavailable(f"{self.name} has been closed.")
                self.connection = Connection(self._origin, self.limits)
                track(self.connection, self._origin)
            return self.connection

    def knock(self) -> socket.socket:
        """A new wire to the supervisor, to hand to another process."""
        return self._origin.connect(as_guest=True)

    def close(self, timeout: float | None) -> None:
        self.is_closed = True
        if self.connection is None:
            self._origin.close()
        else:
            self.connection.close(timeout)

    def __del__(self) -> None:
        if self.connection is None:
            self._origin.close()
        else:
            self.connection.close_soon()


def statuses() -> list[Status]:
    """The latest word from each service that this process is connected to."""
    with _lock:
        connections = list(_connections)
    return [status for connection in connections if (status := connection.status)]


def track(connection: Connection, origin: Source) -> None:
    """Has it closed when the program exits, and disowned in a forked child."""
    with _lock:
        _connections[connection] = origin


def _close_all() -> None:
    was_interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
    connections = list(_connections)
    for connection in connections:
        connection.close_soon()
    for connection in connections:
        connection.close(0 if was_interrupted else None)


def _start_afresh() -> None:
    global _lock
    _lock = new_lock()
    for connection, origin in list(_connections.items()):
        origin.disown()
        connection.disinherit()
    _connections.clear()
    for session in _sessions:
        session.connection = None


atexit.register(_close_all)
os.register_at_fork(after_in_child=_start_afresh)
