"""Messages between a worker and the store."""

from typing import NamedTuple

from oakum.service import protocol
from oakum.service.transport.channel import MOST_DESCRIPTORS, Channel, File, Socket
from oakum.service.weights.share import Layout, Share

#: An object's name, or its place in the order of calls.
Key = str | int


class Message(NamedTuple):
    verb: str
    key: Key
    share: Share | None = None
    #: Whether a share was sent, but the receiver had no room for so many open files.
    overflowed: bool = False


class _Descriptors(protocol.Message):
    """Some of the next message's share."""


class _Packet(protocol.Message):
    verb: str
    key: Key
    layout: Layout | None
    has_host: bool
    has_parked: bool


_decode = protocol.decoder(_Descriptors, _Packet)


class StoreChannel:
    def __init__(self, stream: Socket) -> None:
        self.socket, self._channel = stream, Channel(stream, _decode)
        self._arrived: list[File] | None = []

    def send(self, verb: str, key: Key, share: Share | None = None) -> None:
        """Descriptors go first, in as many packets as they need. The sender keeps its own."""
        descriptors = share.descriptors() if share else []
        for start in range(0, len(descriptors), MOST_DESCRIPTORS):
            lent = list(map(File, descriptors[start : start + MOST_DESCRIPTORS]))
            try:
                self._channel.send(_Descriptors(), lent)
            finally:
                for file in lent:
                    file.detach()
        has = (share.host is not None, share.parked is not None) if share else (False, False)
        self._channel.send(_Packet(verb, key, share.layout if share else None, *has))

    def receive(self) -> Message | None:
        """The next message, if all of it has come. Raises ``EOFError`` if the peer is gone."""
        while received := self._channel.receive():
            packet, files = received
            if isinstance(packet, _Descriptors):
                self._arrived = None if files is None or self._arrived is None else self._arrived + files
                continue
            arrived, self._arrived = self._arrived, []
            if arrived is None or packet.layout is None:
                return Message(packet.verb, packet.key, overflowed=arrived is None)
            descriptors = [file.detach() for file in arrived]
            host = descriptors.pop(0) if packet.has_host else None
            parked = descriptors.pop(0) if packet.has_parked else None
            return Message(packet.verb, packet.key, Share(packet.layout, host, parked, descriptors))
        return None

    def await_message(self) -> Message:
        while (message := self.receive()) is None:
            self._channel.wait()
        return message

    def close(self) -> None:
        self._arrived = []
        self.socket.close()
