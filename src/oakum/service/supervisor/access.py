"""Lets processes in: forks of the owner through a socket that they inherit, and others by the greeting."""

import contextlib
import logging
import os
import resource
import socket
import time
from collections.abc import Callable
from functools import partial

from oakum.service import greeting, status
from oakum.service.protocol import Failed, Problem, encode
from oakum.service.supervisor.loop import Loop
from oakum.service.transport.channel import File, Socket, receive_packet

# Clients leave so many descriptors for new workers, and for shared weights.
_RESERVED = 48
_MOST_GREETING = 64
_LINES_PER_MINUTE = 10


def is_scarce(descriptor: int) -> bool:
    """Numbers are given out lowest first, so a new one shows how many are in use."""
    return descriptor >= resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _RESERVED


class Access:
    def __init__(
        self,
        loop: Loop,
        forks: Socket,
        listener: Socket | None,
        page: File,
        count: Callable[[], int],
        admit: Callable[[Socket], object],
        log: Callable[[int, str], None],
    ) -> None:
        self._loop, self._forks, self._listener, self._page = loop, forks, listener, page
        self._count, self._admit, self._log = count, admit, log
        self._greeting: dict[Socket, float] = {}
        self._complaints = (0, 0)  # The minute, and how many it has had.
        self._is_open = True
        loop.watch(forks.fileno(), self._admit_fork)
        self._listen()

    def tick(self, now: float) -> None:
        for stream, deadline in list(self._greeting.items()):
            if now >= deadline:
                self._refuse(stream, "the client stalled")
        self._listen()

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            for stream in list(self._greeting):
                self._answer(stream, greeting.LATER + b"it is shutting down")
            for each in filter(None, [self._forks, self._listener]):
                self._loop.watch(each.fileno(), None)
                each.close()

    def _listen(self, wanted: bool = True) -> None:
        if self._listener is not None and self._is_open:
            has_room = wanted and len(self._greeting) < _MOST_GREETING
            self._loop.watch(self._listener.fileno(), self._accept if has_room else None)

    def _why_full(self, files: list[File] | None) -> str | None:
        # Each may need a second descriptor, for its large arguments.
        most = min(status.MOST_CLIENTS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2)
        if files is None or self._count() >= most or is_scarce(files[0].fd):
            return (
                f"it has {self._count()} clients, and no room for more; keep one for each process, or raise "
                "`ulimit -n`"
            )
        return None

    def _admit_fork(self) -> None:
        data, files = receive_packet(self._forks)
        if not data:
            self._loop.watch(self._forks.fileno(), None)
        elif files and (why := self._why_full(files)):
            refusal = Problem("Unavailable", f"The service cannot be used: {why}.")
            with contextlib.suppress(OSError):  # It has exited.
                os.write(files[0].fd, encode(Failed(0, None, refusal, False)))
        elif files:
            self._admit(Socket(files[0].detach()))

    def _accept(self) -> None:
        assert self._listener is not None
        try:
            stream = Socket(self._listener.accept()[0].detach())
        except BlockingIOError:
            return
        except OSError as error:
            self._complain(f"A connection could not be accepted: {error}.")
            self._listen(False)  # Until the next tick.
            return
        self._greeting[stream] = time.monotonic() + greeting.PATIENCE
        if (user := greeting.peer_of(stream)[1]) != os.geteuid():
            self._refuse(stream, f"it serves only user {os.geteuid()}, and the client belongs to user {user}")
        else:
            self._loop.watch(stream.fileno(), partial(self._hear, stream))
            self._listen()

    def _hear(self, stream: Socket) -> None:
        data, files = receive_packet(stream)
        try:
            if not data:
                self._answer(stream, b"")
            elif greeting.read(data) == greeting.STATUS:
                self._answer(stream, greeting.OK, [self._page.fd])
            elif files == []:
                raise ValueError("the client sent no channel")
            elif why := self._why_full(files):
                raise ValueError(why)
            elif files:
                self._admit(Socket(os.dup(files[0].fd)))
                self._answer(stream, greeting.OK)
        except (ValueError, OSError) as error:
            self._refuse(stream, str(error))

    def _refuse(self, stream: Socket, reason: str) -> None:
        self._complain(f"Refused pid {greeting.peer_of(stream)[0]}: {reason}.")
        self._answer(stream, greeting.NO + reason.encode())

    def _answer(self, stream: Socket, text: bytes, descriptors: list[int] | None = None) -> None:
        with contextlib.suppress(OSError):
            socket.send_fds(stream, [text], descriptors or [])
        del self._greeting[stream]
        self._loop.watch(stream.fileno(), None)
        stream.close()
        self._listen()

    def _complain(self, text: str) -> None:
        minute = int(time.monotonic()) // 60
        count = self._complaints[1] + 1 if self._complaints[0] == minute else 1
        self._complaints = minute, count
        if count <= _LINES_PER_MINUTE:
            self._log(
                logging.WARNING, text + " No more are logged this minute." * (count == _LINES_PER_MINUTE)
            )
