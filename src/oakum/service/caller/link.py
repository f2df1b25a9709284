"""The caller's end of its link with one worker."""

import contextlib
import mmap
import os
import select
import socket

from oakum._native import HostMapping
from oakum.devices.device import device as find_device
from oakum.service import board, frames, messages
from oakum.service.caller.request import Request
from oakum.service.transport import Inbox
from oakum.service.wire import NO_SIGNAL, NO_WAIT, adopt


class Link:
    def __init__(self, offer: messages.Link, descriptors: list[int]) -> None:
        self.worker, self.pid, self.place, self._caller = offer
        self.device = find_device(offer.device)
        *sockets, results, cells = descriptors
        self._board = memoryview(HostMapping(cells, 0, mmap.PAGESIZE, False)).toreadonly().cast("q")
        os.close(cells)
        self.line, self.back, self._far_line, self._far_back = map(adopt, sockets)
        self._replies = select.poll()
        self._replies.register(self.line, select.POLLIN)
        self.inbox = Inbox(results)
        self.sent: dict[int, Request] = {}
        """By ticket. The first is running, or about to, and a second waits in the socket behind it."""
        self.last_ticket = 0
        self.verdicts: dict[int, messages.Problem] | None = None
        """Set once the worker has gone: the errors of the requests that it had started."""

    def head(self) -> Request | None:
        return next(iter(list(self.sent.values())), None)

    def is_taken(self) -> bool:
        """Whether the worker is running another caller's request."""
        return self._board[board.TICKET] != 0 and self._board[board.CALLER] != self._caller

    def send(self, request: Request) -> None:
        request.link = self
        self.last_ticket = request.ticket
        self.sent[request.ticket] = request
        method = request.method.encode()
        flags = frames.DIRECT if request.is_direct else frames.STREAM if request.is_stream else 0
        header = frames.REQUEST.pack(request.ticket, request.timeout, flags, len(method))
        self.line.send(header + method + request.parcel, NO_SIGNAL)

    def has_reply(self, seconds: float) -> bool:
        return bool(self._replies.poll(seconds * 1000))

    def recall(self) -> list[Request]:
        """Takes back what the worker has not read. A datagram goes to only one of two readers."""
        unread = []
        with contextlib.suppress(BlockingIOError):
            while frame := self._far_line.recv(frames.REQUEST.size, NO_WAIT):
                if request := self.sent.get(frames.REQUEST.unpack(frame)[0]):
                    unread.append(request)
        return unread

    def give_credit(self, ticket: int, count: int) -> None:
        if self.verdicts is None:
            with contextlib.suppress(ConnectionError):  # The supervisor has let go of this caller.
                self.back.send(frames.CREDIT.pack(ticket, count), NO_SIGNAL)

    def hang_up(self) -> None:
        """A thread that is waiting on the line gets what has arrived, and then the end."""
        self._far_line.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        for part in (self.line, self.back, self._far_line, self._far_back, self.inbox):
            part.close()
