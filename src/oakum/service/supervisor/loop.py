"""Waits on descriptors and channels, and calls what was registered for each."""

import selectors
from collections.abc import Callable, Sequence
from typing import Any

from oakum.service.protocol import Record
from oakum.service.transport.channel import Channel, File, Socket
from oakum.service.transport.spinning import Spinner

Handler = Callable[[], object]

_READ, _WRITE = selectors.EVENT_READ, selectors.EVENT_WRITE

_SPIN_SECONDS = 100e-6


class Loop:
    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._watched: dict[int, tuple[Handler | None, Handler | None]] = {}
        self._spinner = Spinner(_SPIN_SECONDS)

    def watch(self, descriptor: int, on_readable: Handler | None, on_writable: Handler | None = None) -> None:
        """With neither it stops watching, which must come before the descriptor is closed."""
        if self._watched.pop(descriptor, None):
            self._selector.unregister(descriptor)
        if events := _READ * bool(on_readable) | _WRITE * bool(on_writable):
            handlers = self._watched[descriptor] = on_readable, on_writable
            self._selector.register(descriptor, events, handlers)

    def close(self) -> None:
        self._selector.close()
        self._watched.clear()

    def run_once(self, seconds: float, after_each: Handler) -> None:
        for key, events in self._spinner.wait(self._selector.select, seconds):
            on_readable, on_writable = key.data
            # An earlier handler of this round may have closed it, and its number may be in use again.
            if events & _WRITE and self._watched.get(key.fd) is key.data:
                on_writable()
            if events & _READ and self._watched.get(key.fd) is key.data:
                on_readable()
            after_each()


class WatchedChannel(Channel):
    """Sends what did not fit as soon as there is room."""

    def __init__(
        self, loop: Loop, stream: Socket, decode: Callable[[bytes], Any], on_readable: Handler
    ) -> None:
        super().__init__(stream, decode)
        self.on_flushed: Handler | None = None
        self.is_open = self._is_read = True
        self._loop, self._on_readable = loop, on_readable
        self._update()

    def tell(self, message: Record, files: Sequence[File] = ()) -> None:
        was_behind = bool(self.unsent)
        if self.is_open and self.post(message, files) and not was_behind:
            self._update()

    def read(self, is_read: bool) -> None:
        """A peer that is not read soon has to wait."""
        if self.is_open and is_read != self._is_read:
            self._is_read = is_read
            self._update()

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self._loop.watch(self.socket.fileno(), None)
            self.socket.close()
            self.unsent.clear()
            self.on_flushed = self._on_readable = None  # type: ignore[assignment]

    def _flush(self) -> None:
        if not self.flush():
            self._update()
            if self.on_flushed:
                self.on_flushed()

    def _update(self) -> None:
        reading, writing = self._on_readable if self._is_read else None, self._flush if self.unsent else None
        self._loop.watch(self.socket.fileno(), reading, writing)
