"""One channel to one supervisor."""

import contextlib
import itertools
import math
import socket
import weakref
from typing import Any

from oakum.service import protocol, status
from oakum.service.protocol import Plan
from oakum.service.transport.channel import Channel, File, Socket


class Connection(Channel):
    """Whoever takes a request out of ``requests`` has the duty to see to it."""

    def __init__(self, stream: Socket, plan: Plan | None, page: status.Page | None) -> None:
        super().__init__(stream, protocol.to_client)
        self.page = page
        if plan is not None:  # Or else it comes with the welcome.
            self.plan = plan
        self.requests: dict[int, Any] = {}
        self.number: int | None = None
        """What the page calls this client, once the supervisor has said."""
        self.is_lost = self.was_told_to_close = False
        self.refusal: str | None = None
        """Why no more requests may be sent on it, although the supervisor lives."""
        self.borrowed: dict[tuple[int, int], object] = {}
        """By arena and offset, a weak reference to each outcome in a block that has not been read."""
        self._cell = 0
        self._arenas: dict[int, weakref.ref[File]] = {}

    def share(self, arena: int, file: File) -> File:
        """One descriptor serves all of a worker's results that are waiting to be read."""
        if (known := self._arenas.get(arena)) and (first := known()):
            return first
        self._arenas = {key: each for key, each in self._arenas.items() if each()} | {
            arena: weakref.ref(file)
        }
        return file

    def welcome(self, message: protocol.Welcome, files: list[File] | None) -> None:
        if files:
            self.page = status.Page(files[0])
        self.plan, self._cell = message.plan, status.CLIENT_ROWS + 2 * message.row
        self.number = message.client

    def last_read(self) -> float:
        """The id of the last request that the supervisor has read."""
        return 0 if self.page is None or self.number is None else self.page.cells[self._cell]

    def unread(self) -> int:
        """How many of this client's requests are still on their way to the supervisor."""
        last_read = self.last_read()
        newest = itertools.takewhile(lambda each: each[0] > last_read, reversed(self.requests.copy().items()))
        return sum(type(each.message) is protocol.Submit and not each.is_withdrawn for _, each in newest)

    def awaited(self) -> list[Any]:
        return [each for each in list(self.requests.values()) if not each.is_withdrawn]

    def take_requests(self) -> list[Any]:
        return [request for id in list(self.requests) if (request := self.requests.pop(id, None))]

    def running(self) -> set[int]:
        """The ids of this client's requests that workers have."""
        rows = () if self.page is None else self.page.running()
        return {int(id) for client, id, *_ in rows if client == self.number}

    def may_have_run(self) -> tuple[set[int], float]:
        """Once the supervisor has died: the ids, and all ids up to a last one, that may have run."""
        if self.page is None:
            return set(), math.inf if self.number else 0
        was_behind = self.number is not None and self.page.cells[self._cell + 1]
        return self.running(), self.last_read() if was_behind else 0

    def hang_up(self) -> None:
        """Workers reuse a client's blocks once it has gone, so until they are read it only stops listening.

        The socket closes with its last reference, so never under a thread that is sending.
        """
        self.is_lost = True
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RD if self.borrowed else socket.SHUT_RDWR)
