"""The worker's end of its link with one caller."""

from oakum.service import frames
from oakum.service.transport import Inbox, Outbox
from oakum.service.wire import NO_SIGNAL, NO_WAIT, adopt


class Link:
    def __init__(self, caller: int, descriptors: list[int]) -> None:
        line, back, results, arguments = descriptors
        self.caller = caller
        self.line, self.back = adopt(line), adopt(back)
        self.outbox, self.inbox = Outbox(results, replies=True), Inbox(arguments)
        self.ticket = 0
        self.reply_socket = self.back

    def reply(self, kind: int, parcel: bytes = b"") -> None:
        try:  # noqa: SIM105 - contextlib.suppress takes half a microsecond.
            self.reply_socket.send(frames.REPLY.pack(self.ticket, kind) + parcel, NO_SIGNAL)
        except ConnectionError:  # The caller has gone, and the line will say so.
            pass

    def read_credit(self) -> int | None:
        """How many more items the current stream may send, or None if it has been closed."""
        credit = 0
        while True:
            try:
                frame = self.back.recv(frames.CREDIT.size, NO_WAIT)
            except BlockingIOError:
                return credit
            except ConnectionError:
                return None
            ticket, more = frames.CREDIT.unpack(frame) if frame else (self.ticket, 0)
            if ticket == self.ticket:
                if not more:
                    return None
                credit += more

    def close(self) -> None:
        for part in (self.line, self.back, self.outbox, self.inbox):
            part.close()
