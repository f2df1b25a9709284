"""The supervisor's side: keeps each device's shares, and lets one worker at a time build or wake each.

| A worker says | The store answers |
|---|---|
| ``claim`` | ``use`` with the share; or ``make``, with the share if it is asleep. Others wait meanwhile. |
| ``publish`` with the share | ``kept``, or ``full`` |
| ``abandon`` | Nothing. The next in line makes it. |
| ``park`` with a host copy | ``kept``, or ``full`` |
"""

from dataclasses import dataclass, field

from oakum.service.transport.channel import Socket
from oakum.service.weights.channel import Key, Message, StoreChannel
from oakum.service.weights.share import Share


@dataclass(eq=False)
class _Worker:
    device: str
    channel: StoreChannel


@dataclass(eq=False)
class _Entry:
    share: Share | None = None
    line: list[_Worker] = field(default_factory=list)  # The first is making it, and the rest wait.


class Store:
    """For one thread. No method waits for a worker."""

    def __init__(self) -> None:
        self._workers: dict[object, _Worker] = {}
        self._entries: dict[tuple[str, Key], _Entry] = {}

    def attach(self, worker: object, device: str, channel: Socket) -> None:
        """Takes over ``channel``, whose other end the worker gives to ``connect``."""
        self._workers[worker] = _Worker(device, StoreChannel(channel))

    def serve(self, stream: Socket) -> bool:
        """Handles what has arrived on a worker's socket. Returns whether more may come."""
        worker = next(each for each in self._workers.values() if each.channel.socket is stream)
        try:
            while message := worker.channel.receive():
                self._handle(worker, message)
        except EOFError:
            self._disconnect(worker)
            return False
        return True

    def detach(self, worker: object) -> None:
        """Forgets a worker that has died. If it was making a share, the next in line takes over."""
        if gone := self._workers.pop(worker, None):
            self._disconnect(gone)
            gone.channel.close()

    def vacate(self, device: str) -> None:
        """Lets go of the GPU, once its workers have gone. What was not parked will be built again."""
        for (place, _), entry in self._entries.items():
            if place == device and (share := entry.share):
                share.leave_gpu()
                if share.asleep and share.parked is None:
                    share.close()
                    entry.share = None

    def shared_bytes(self, device: str) -> int:
        """The memory that shares take on the device now."""
        entries = (entry for (place, _), entry in self._entries.items() if place == device)
        return sum(entry.share.bytes_on(device) for entry in entries if entry.share)

    def parked_bytes(self, device: str) -> int:
        shares = (entry.share for (place, _), entry in self._entries.items() if place == device)
        return sum(share.layout.gpu_size for share in shares if share and share.parked is not None)

    def close(self) -> None:
        while self._workers:
            self._workers.popitem()[1].channel.close()
        while self._entries:
            if share := self._entries.popitem()[1].share:
                share.close()

    def _handle(self, worker: _Worker, message: Message) -> None:
        verb, key, share, overflowed = message
        entry = self._entries.setdefault((worker.device, key), _Entry())
        if verb == "claim":
            entry.line.append(worker)
            if len(entry.line) == 1:
                self._call_next(key, entry)
            return
        if verb == "park":
            if share and entry.share and entry.share.parked is None:
                entry.share.parked, share.parked = share.parked, None
        elif share:
            entry.share, share = share, entry.share
        if share:
            share.close()
        if verb != "abandon":
            self._tell(worker, "full" if overflowed else "kept", key)
        self._leave_line(worker, key, entry)

    def _call_next(self, key: Key, entry: _Entry) -> None:
        if entry.share and not entry.share.asleep:
            waiting, entry.line = entry.line, []
            for worker in waiting:
                self._tell(worker, "use", key, entry.share)
        elif entry.line:
            self._tell(entry.line[0], "make", key, entry.share)

    def _leave_line(self, worker: _Worker, key: Key, entry: _Entry) -> None:
        if worker in entry.line:
            was_making = entry.line[0] is worker
            entry.line.remove(worker)
            if was_making:
                self._call_next(key, entry)

    def _tell(self, worker: _Worker, verb: str, key: Key, share: Share | None = None) -> None:
        # A worker has one question open at most, so these few small packets never fill the socket.
        worker.channel.send(verb, key, share)

    def _disconnect(self, worker: _Worker) -> None:
        for (_, key), entry in self._entries.items():
            self._leave_line(worker, key, entry)
