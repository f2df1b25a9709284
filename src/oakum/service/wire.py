"""Pickled messages, with descriptors, between the supervisor and each of the other processes."""

import array
import os
import pickle
import select
import socket
import struct
from collections import deque
from collections.abc import Iterable

_HEADER = struct.Struct("<IH")  # The pickle's length, and how many descriptors come with it.
_READ_SIZE = 1 << 16
_ANCILLARY_SIZE = socket.CMSG_SPACE(4 * 64)

# Plain integers, because combining the enumerations takes a microsecond.
NO_WAIT = int(socket.MSG_DONTWAIT)
NO_SIGNAL = int(socket.MSG_NOSIGNAL)


class _Socket(socket.socket):
    def __del__(self) -> None:
        self.close()  # A worker's stay open until it exits, which is no reason for a warning.


def adopt(descriptor: int) -> socket.socket:
    """A socket that blocks, whatever ``socket.setdefaulttimeout`` says."""
    made = _Socket(fileno=descriptor)
    made.setblocking(True)
    return made


def pair(kind: socket.SocketKind = socket.SOCK_STREAM) -> tuple[socket.socket, socket.socket]:
    near, far = socket.socketpair(socket.AF_UNIX, kind)
    return adopt(near.detach()), adopt(far.detach())


def receive_with_descriptors(source: socket.socket) -> tuple[bytes, list[int]]:
    """Raises ``BlockingIOError`` if nothing has arrived."""
    data, ancillary, _, _ = source.recvmsg(_READ_SIZE, _ANCILLARY_SIZE, NO_WAIT | socket.MSG_CMSG_CLOEXEC)
    return data, [descriptor for _, _, packed in ancillary for descriptor in array.array("i", packed)]


def send_with_descriptors(target: socket.socket, data: bytes | memoryview, descriptors: list[int]) -> int:
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))] if descriptors else []
    return target.sendmsg([data], rights, NO_WAIT | NO_SIGNAL)


def close_all(descriptors: Iterable[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


class Wire:
    """One end of a stream. Only ``send`` and ``wait`` block. What is sent to a dead peer is dropped."""

    def __init__(self, stream: socket.socket) -> None:
        self.socket = stream
        self.ended = False
        """Whether the peer has gone, and all that it sent has been read."""
        self.backlog = 0
        """Bytes posted and not yet sent."""
        self._outgoing: deque[tuple[memoryview, list[int]]] = deque()
        self._incoming = bytearray()
        self._descriptors: deque[int] = deque()

    def post(self, message: object, descriptors: Iterable[int] = ()) -> None:
        """Sends what fits now, and leaves the rest to ``flush``. The caller keeps its descriptors."""
        body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        copies = [os.dup(descriptor) for descriptor in descriptors]
        self._outgoing.append((memoryview(_HEADER.pack(len(body), len(copies)) + body), copies))
        self.backlog += _HEADER.size + len(body)
        self.flush()

    def flush(self) -> None:
        while self._outgoing:
            data, descriptors = self._outgoing[0]
            try:
                sent = send_with_descriptors(self.socket, data, descriptors)
            except BlockingIOError:
                return
            except ConnectionError:
                sent = len(data)
            self._outgoing.popleft()
            self.backlog -= sent
            close_all(descriptors)
            if sent < len(data):
                self._outgoing.appendleft((data[sent:], []))

    def send(self, message: object, descriptors: Iterable[int] = ()) -> None:
        self.post(message, descriptors)
        while self._outgoing:
            self.wait(select.POLLOUT)
            self.flush()

    def wait(self, event: int = select.POLLIN, seconds: float | None = None) -> bool:
        poller = select.poll()
        poller.register(self.socket, event)
        return bool(poller.poll(None if seconds is None else seconds * 1000))

    def receive(self) -> list[tuple[object, list[int]]]:
        """The whole messages that have arrived, each with descriptors that are now the caller's."""
        while not self.ended:
            try:
                data, descriptors = receive_with_descriptors(self.socket)
            except BlockingIOError:
                break
            except ConnectionError:
                data, descriptors = b"", []
            self._incoming += data
            self._descriptors += descriptors
            self.ended = not data
            if len(data) == _READ_SIZE:  # A peer that never pauses must not keep the reader here.
                break
        messages = []
        while len(self._incoming) >= _HEADER.size:
            length, count = _HEADER.unpack_from(self._incoming)
            end = _HEADER.size + length
            if len(self._incoming) < end:
                break
            if len(self._descriptors) < count:
                raise OSError("This process has too many open files. Raise the limit with `ulimit -n`.")
            message = pickle.loads(self._incoming[_HEADER.size : end])
            del self._incoming[:end]
            messages.append((message, [self._descriptors.popleft() for _ in range(count)]))
        return messages

    def close(self) -> None:
        self.ended = True
        self.socket.close()
        while self._outgoing:
            close_all(self._outgoing.pop()[1])
        while self._descriptors:
            os.close(self._descriptors.pop())
        self.backlog = 0
