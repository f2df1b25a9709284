"""Messages between a worker and the store, on a SOCK_SEQPACKET socket."""

import array
import os
import pickle
import socket
from typing import NamedTuple

from oakum.service.weights.share import Share

#: Linux's limit for one message.
MOST_DESCRIPTORS = 253

_MOST_BYTES = 16 << 10
_ANCILLARY_BYTES = socket.CMSG_SPACE(MOST_DESCRIPTORS * array.array("i").itemsize)

#: An object's name, or its place in the order of calls.
Key = str | int


class Message(NamedTuple):
    verb: str
    key: Key
    share: Share | None = None
    #: Whether a share was sent, but the receiver had no room for so many open files.
    overflowed: bool = False


class Link:
    def __init__(self, channel: socket.socket) -> None:
        self.socket = channel
        self._arrived: list[int] = []
        self._overflowed = False

    def send(self, verb: str, key: Key, share: Share | None = None) -> None:
        """Descriptors go first, in as many packets as they need. The sender keeps its own."""
        descriptors = share.descriptors() if share else []
        for start in range(0, len(descriptors), MOST_DESCRIPTORS):
            batch = array.array("i", descriptors[start : start + MOST_DESCRIPTORS])
            rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, batch
            self.socket.sendmsg([pickle.dumps(None)], [rights], socket.MSG_NOSIGNAL)
        form = share and (share.layout, share.host is not None, share.parked is not None)
        self.socket.send(pickle.dumps((verb, key, form)), socket.MSG_NOSIGNAL)

    def read_packet(self, flags: int = 0) -> Message | None:
        """The message that the next packet completes, if any. Raises ``EOFError`` if the peer is gone."""
        data, ancillary, outcome, _ = self.socket.recvmsg(
            _MOST_BYTES, _ANCILLARY_BYTES, flags | socket.MSG_CMSG_CLOEXEC
        )
        for _, _, rights in ancillary:
            self._arrived += array.array("i", rights)
        self._overflowed |= bool(outcome & socket.MSG_CTRUNC)
        if not data:
            raise EOFError
        if (content := pickle.loads(data)) is None:
            return None
        verb, key, form = content
        if self._overflowed:
            self._drop_arrived()
            return Message(verb, key, overflowed=True)
        if form is None:
            return Message(verb, key)
        layout, has_host, has_parked = form
        descriptors, self._arrived = self._arrived, []
        host = descriptors.pop(0) if has_host else None
        parked = descriptors.pop(0) if has_parked else None
        return Message(verb, key, Share(layout, host, parked, descriptors))

    def close(self) -> None:
        self._drop_arrived()
        self.socket.close()

    def _drop_arrived(self) -> None:
        self._overflowed = False
        while self._arrived:
            os.close(self._arrived.pop())
