"""Typed messages, with descriptors, on a ``SOCK_SEQPACKET`` socket.

A packet is sent and received whole or not at all, so threads can share a channel, and Ctrl-C cannot tear it.
"""

import array
import errno
import select
import socket
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from oakum._native import File as File
from oakum.service.protocol import Record, encode

LARGEST_PACKET = 48 << 10
#: Linux's limit for one packet.
MOST_DESCRIPTORS = 253

# These begin the parts of a longer message. No whole message begins so.
_MORE, _LAST = b"+", b"."
_ANCILLARY = socket.CMSG_SPACE(MOST_DESCRIPTORS * 4)
# Plain integers, because combining the enumerations takes a microsecond.
_CLOSE_ON_EXEC, _TRUNCATED = int(socket.MSG_CMSG_CLOEXEC), int(socket.MSG_CTRUNC)


class Socket(socket.socket):
    """It closes with its last reference, and never blocks, whatever ``socket.setdefaulttimeout`` says."""

    def __init__(self, descriptor: int) -> None:
        super().__init__(fileno=descriptor)
        self.setblocking(False)

    def __del__(self) -> None:
        self.close()


def pair() -> tuple[Socket, File]:
    """One end to use, and one to hand to another process."""
    near, far = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    return Socket(near.detach()), File(far.detach())


def receive_packet(source: socket.socket) -> tuple[bytes, list[File] | None]:
    """The files are None if this process had no room for them. Raises ``BlockingIOError``."""
    # Not socket.recv_fds, which leaves the descriptors open in every program that this process starts.
    try:
        data, ancillary, flags, _ = source.recvmsg(LARGEST_PACKET + 1, _ANCILLARY, _CLOSE_ON_EXEC)
    except ConnectionResetError:  # The peer left messages unread. What it sent is still to come.
        return receive_packet(source)
    files = [File(fd) for _, _, packed in ancillary for fd in array.array("i", packed)] if ancillary else []
    return data, None if flags & _TRUNCATED else files


class Channel:
    """What is sent to a peer that has gone is dropped. Only one thread may ``flush``, and one ``receive``."""

    def __init__(self, stream: Socket, decode: Callable[[bytes], Any]) -> None:
        self.socket, self.decode = stream, decode
        self.unsent: deque[tuple[bytes, Sequence[File]]] = deque()
        self._parts: list[bytes] = []

    def post(self, message: Record, files: Sequence[File] = ()) -> bool:
        """Never waits. Returns whether some is left for ``flush``. Long messages need one sender."""
        data = encode(message)
        if len(data) > LARGEST_PACKET:
            whole = memoryview(data)
            *others, last = (whole[at : at + LARGEST_PACKET] for at in range(0, len(data), LARGEST_PACKET))
            self.unsent.extend([*((_MORE + part, ()) for part in others), (_LAST + last, files)])
        elif self.unsent or not self._send(data, files):
            self.unsent.append((data, files))
        else:
            return False
        return True

    def flush(self) -> bool:
        """Returns whether some is still left."""
        while self.unsent and self._send(*self.unsent[0]):
            self.unsent.popleft()
        return bool(self.unsent)

    def send(self, message: Record, files: Sequence[File] = ()) -> None:
        """Waits for room."""
        if self.post(message, files):
            while self.flush():
                self.wait(select.POLLOUT)

    def wait(self, event: int = select.POLLIN, seconds: float | None = None) -> bool:
        poller = select.poll()
        poller.register(self.socket, event)
        return bool(poller.poll(None if seconds is None else seconds * 1000))

    def receive(self) -> tuple[Any, list[File] | None] | None:
        """The next message, if all of it has come. Raises ``EOFError`` once the peer has gone."""
        while True:
            try:
                data, files = receive_packet(self.socket)
            except BlockingIOError:
                return None
            if data > b"\x7f":
                return self.decode(data), files
            if not data:
                raise EOFError
            self._parts.append(data[1:])
            if data[:1] != _MORE:
                parts, self._parts = self._parts, []
                return self.decode(b"".join(parts)), files

    def await_message(self) -> tuple[Any, list[File] | None]:
        while (received := self.receive()) is None:
            self.wait()
        return received

    def _send(self, data: bytes, files: Sequence[File]) -> bool:
        try:
            if files:
                socket.send_fds(self.socket, [data], [file.fd for file in files])
            else:
                self.socket.send(data)
        except OSError as error:
            # The second is a limit on descriptors in flight, which passes as they are received.
            return error.errno not in (errno.EAGAIN, errno.ETOOMANYREFS, errno.ENOBUFS, errno.ENOMEM)
        return True
