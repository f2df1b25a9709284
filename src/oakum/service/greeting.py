"""The first words on the socket of ``oakum serve``. They are plain text, so any two versions can say why not.

A client sends ``oakum VERSION call`` with its end of a channel, or ``oakum VERSION status``. The supervisor
answers ``ok``, with the status page for the second, or ``no: REASON`` or ``later: REASON``, and hangs up.
"""

import contextlib
import os
import select
import socket
import struct

import oakum
from oakum.core.errors import Unavailable
from oakum.service.transport.blocks import too_many_files
from oakum.service.transport.channel import File, receive_packet

#: How long either end waits for the other.
PATIENCE = 3.0
CALL, STATUS = "call", "status"
OK, NO, LATER = b"ok", b"no: ", b"later: "

_CREDENTIALS = struct.Struct("iII")
_TIMEVAL = struct.Struct("ll")


class NotYet(Unavailable):
    """No server is there now, and one may come."""


def peer_of(stream: socket.socket) -> tuple[int, int]:
    """Its pid and its user."""
    pid, user, _ = _CREDENTIALS.unpack(
        stream.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    )
    return pid, user


def read(data: bytes) -> str:
    """What a client asks for. Raises ``ValueError`` with the reason to give it."""
    match data[:200].decode(errors="replace").split():
        case ["oakum", oakum.__version__, kind] if kind in (CALL, STATUS):
            return kind
        case ["oakum", theirs, *_] if theirs != oakum.__version__:
            versions = f"it runs Oakum {oakum.__version__}, and the client {theirs:.40}"
            raise ValueError(f"{versions}; install the same version for both")
    raise ValueError("the client does not speak its protocol")


def greet(path: str, kind: str, files: list[File]) -> list[File]:
    """Returns the files of the answer. Raises ``NotYet`` or ``Unavailable``."""
    unusable = f"The service at {path} cannot be used"
    with _dial(path) as stream:
        if (user := peer_of(stream)[1]) != os.geteuid():
            raise Unavailable(
                f"The service at {path} belongs to user {user}, and this is user {os.geteuid()}. "
                "Its answers are pickles, which can run code, so both must be the same user."
            )
        poller = select.poll()
        poller.register(stream, select.POLLIN)
        with contextlib.suppress(ConnectionError):  # It may have said why before it hung up.
            socket.send_fds(
                stream, [f"oakum {oakum.__version__} {kind}\n".encode()], [file.fd for file in files]
            )
        if not poller.poll(PATIENCE * 1000):
            raise NotYet(f"{unusable}: it did not answer in {PATIENCE:g} s.")
        answer, given = receive_packet(stream)
    if given is None:
        raise too_many_files(f"Reaching {path}")
    if answer == OK:
        return given
    if not answer:
        raise NotYet(f"{unusable}: it hung up.")
    for word, refusal in ((NO, Unavailable), (LATER, NotYet)):
        if answer.startswith(word):
            raise refusal(f"{unusable}: {answer.removeprefix(word).decode(errors='replace')}.")
    raise Unavailable(f"{unusable}: it does not speak this version's protocol.")


def _dial(path: str) -> socket.socket:
    stream = None
    try:
        stream = socket.socket(socket.AF_UNIX)
        # Python's own timeout would not wait for room in the listener's backlog.
        stream.setblocking(True)
        stream.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _TIMEVAL.pack(int(PATIENCE), 1))
        stream.connect(path)
    except OSError as error:
        if stream is not None:
            stream.close()
        raise _explain(error, path) from None
    return stream


def _explain(error: OSError, path: str) -> Unavailable:
    if isinstance(error, FileNotFoundError | ConnectionRefusedError):
        return NotYet(
            f"Nothing is serving at {path}. Start `oakum serve` with that --socket, or wait for it."
        )
    if isinstance(error, BlockingIOError):
        return NotYet(f"The service at {path} cannot be reached: it accepts no connection.")
    if isinstance(error, PermissionError):
        return Unavailable(
            f"User {os.geteuid()} may not open {path}. Run this as the user who runs `oakum serve`."
        )
    return Unavailable(f"The service at {path} cannot be reached: {error.strerror}.")
