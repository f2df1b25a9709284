"""One connection to a service's socket, from either end."""

import os
import select
import socket
import struct
import time

import oakum
from oakum.core.errors import Unavailable
from oakum.service.remote.framing import BadFrame, Message, Parser, encode
from oakum.service.wire import close_all, receive_with_descriptors, send_with_descriptors

#: Seconds for each side's part of the greeting.
PATIENCE = 3.0

_CREDENTIALS = struct.Struct("iII")
_TIMEVAL = struct.Struct("ll")


class NotYet(Unavailable):
    """Waiting may cure it: the server is absent, is slow to start, or is making way for another."""


class Channel:
    def __init__(self, stream: socket.socket) -> None:
        stream.setblocking(True)  # Whatever setdefaulttimeout says. Each call here says not to wait.
        self.socket = stream
        credentials = stream.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        self.pid, self.user, _ = _CREDENTIALS.unpack(credentials)
        self.descriptor: int | None = None
        """The one that has come with the frames. It closes with the channel, unless this is reset."""
        self._parser = Parser()

    @property
    def is_own_user(self) -> bool:
        return bool(self.user == os.geteuid())

    def has_ended(self) -> bool:
        """Whether either end has hung up. It reads nothing, so any thread may ask."""
        try:
            self._wait(select.POLLRDHUP, 0)
        except TimeoutError:
            return False
        except ValueError:  # It has been closed.
            pass
        return True

    def send(self, frame: bytes, descriptors: list[int] | None = None, seconds: float = PATIENCE) -> None:
        """Raises ``OSError`` if the peer has gone, or has not made room in time."""
        deadline, rest = time.monotonic() + seconds, memoryview(frame)
        while rest:
            try:
                rest, descriptors = rest[send_with_descriptors(self.socket, rest, descriptors or []) :], None
            except BlockingIOError:
                self._wait(select.POLLOUT, deadline)

    def receive(self, seconds: float) -> Message | None:
        """None once the peer has hung up. ``seconds`` is for the whole frame, however it trickles in."""
        deadline = time.monotonic() + seconds
        while (message := self._parser.next()) is None:
            self._wait(select.POLLIN, deadline)
            try:
                data, descriptors = receive_with_descriptors(self.socket)
            except ConnectionError:
                data, descriptors = b"", []
            if descriptors and self.descriptor is None:
                self.descriptor = descriptors.pop()
            close_all(descriptors)
            if not data:
                self._parser.end()
                return None
            self._parser.feed(data)
        return message

    def close(self) -> None:
        self.socket.close()
        descriptor, self.descriptor = self.descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    def _wait(self, event: int, deadline: float) -> None:
        poller = select.poll()
        poller.register(self.socket, event)
        if not poller.poll(max(0.0, deadline - time.monotonic()) * 1000):
            raise TimeoutError


def greet(path: str, kind: str, **fields: object) -> tuple[Channel, Message]:
    """Opens a connection, sends its first frame and reads the answer. Raises ``Unavailable``."""
    try:
        channel = Channel(_dial(path))
    except (FileNotFoundError, ConnectionRefusedError):
        raise NotYet(
            f"Nothing is serving at {path}. Start `oakum serve` with that --socket, or wait for it."
        ) from None
    except BlockingIOError:
        raise NotYet(f"The service at {path} cannot be reached: it accepts no connection.") from None
    except PermissionError:
        raise Unavailable(
            f"User {os.geteuid()} may not open {path}. Run this as the user who runs `oakum serve`."
        ) from None
    except OSError as error:
        raise Unavailable(f"The service at {path} cannot be reached: {error.strerror}.") from None
    try:
        return channel, _exchange(channel, path, encode(kind, version=oakum.__version__, **fields), kind)
    except BaseException:
        channel.close()
        raise


def ask_status(path: str, *, detailed: bool = False, after: tuple[int, ...] | None = None) -> Message:
    """``after`` is from ``Tether.flush``. The answer is then no older than what that client knows."""
    channel, answer = greet(path, "status", detailed=detailed, after=after)
    channel.close()
    del answer["kind"]
    return answer


def _dial(path: str) -> socket.socket:
    stream = socket.socket(socket.AF_UNIX)
    try:
        # Python's own timeout would not wait for room in the listener's backlog.
        stream.setblocking(True)
        stream.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _TIMEVAL.pack(int(PATIENCE), 0))
        stream.connect(path)
    except BaseException:
        stream.close()
        raise
    return stream


def _exchange(channel: Channel, path: str, frame: bytes, kind: str) -> Message:
    if not channel.is_own_user:
        raise Unavailable(
            f"The service at {path} belongs to user {channel.user}, and this is user {os.geteuid()}. "
            "Its answers are pickles, which can run code, so both must be the same user."
        )
    unusable = f"The service at {path} cannot be used"
    try:
        channel.send(frame)
        answer = channel.receive(PATIENCE)
    except TimeoutError:
        raise NotYet(f"{unusable}: it did not answer in {PATIENCE:g} s.") from None
    except ConnectionError:
        answer = None
    except (BadFrame, OSError) as error:
        raise Unavailable(f"{unusable}: {error}.") from None
    if answer is None:
        raise NotYet(f"{unusable}: it hung up.")
    if answer["kind"] != kind:
        refusal = NotYet if answer.get("is_passing") else Unavailable
        raise refusal(f"{unusable}: {answer.get('reason', 'it gave the wrong answer')}.")
    return answer
