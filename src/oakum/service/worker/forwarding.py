"""Sends a worker's output, log records and events to the caller."""

import codecs
import contextlib
import ctypes
import faulthandler
import io
import logging
import os
import sys
import threading
from typing import Any

from oakum.core.events import on_event
from oakum.core.locks import new_lock
from oakum.service import frames
from oakum.service.messages import Log, Output
from oakum.service.wire import Wire
from oakum.service.worker.link import Link

_PLAIN = (str, int, float, bool, bytes, type(None))
_LINE_BUFFERED = 1


class Forwarder:
    """What a request says travels ahead of its reply, so the caller has it first. The rest goes by the wire.

    Stderr, and native code's stdout, go through the supervisor's pipes, which still work in a crash.
    """

    def __init__(self, wire: Wire) -> None:
        self.link: Link | None = None
        """Set while a request runs."""
        self.is_forked = False
        self._wire = wire
        self._thread = threading.get_ident()
        self._lock = new_lock()

    def install(self, log_levels: dict[str, int]) -> None:
        os.register_at_fork(after_in_child=lambda: setattr(self, "is_forked", True))
        faulthandler.enable(2)
        libc = ctypes.CDLL(None)
        libc.setvbuf(ctypes.c_void_p.in_dll(libc, "stdout"), None, _LINE_BUFFERED, ctypes.c_size_t(0))
        self.stdout = io.TextIOWrapper(_Stdout(self), "utf-8", "backslashreplace", line_buffering=True)
        sys.stdout = self.stdout
        unbuffered = io.FileIO(2, "w", closefd=False)
        sys.stderr = io.TextIOWrapper(unbuffered, "utf-8", "backslashreplace", write_through=True)
        for name, level in log_levels.items():
            logging.getLogger(name).setLevel(level)
        logging.getLogger().handlers[:] = [_Handler(self)]
        on_event(self.note)

    def note(self, note: object) -> None:
        link = self.link
        if link is not None and threading.get_ident() == self._thread and not self.is_forked:
            link.reply(frames.NOTE, link.outbox.pack(note, sys.maxsize, "The output"))
        else:
            self.tell(note)

    def tell(self, message: object) -> None:
        """Sends to the supervisor, from any thread."""
        if not self.is_forked:
            with self._lock:
                self._wire.send(message)

    def flush(self) -> None:
        with contextlib.suppress(ValueError):  # The user's code has closed it.
            self.stdout.flush()


class _Stdout(io.RawIOBase):
    name = "<stdout>"

    def __init__(self, forwarder: Forwarder) -> None:
        self._forwarder = forwarder
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return 1

    def write(self, data: Any) -> int:
        if self._forwarder.is_forked:
            return os.write(1, data)
        self._forwarder.note(Output("stdout", self._decoder.decode(bytes(data))))
        return len(data)


class _Handler(logging.Handler):
    def __init__(self, forwarder: Forwarder) -> None:
        super().__init__()
        self._forwarder = forwarder

    def emit(self, record: logging.LogRecord) -> None:
        if (record.name, record.module) == ("oakum", "events"):
            return  # The caller logs the event itself.
        try:
            text = self.format(record)  # This also fills in the message, and the traceback's text.
            if self._forwarder.is_forked:
                print(text, file=sys.stderr)
                return
            fields = {name: _plain(value) for name, value in vars(record).items() if name != "args"}
            self._forwarder.note(Log({**fields, "msg": record.message, "args": None, "exc_info": None}))
        except Exception:
            self.handleError(record)


def _plain(value: Any, depth: int = 4) -> object:
    """The supervisor reads these too, and must import nothing to do so."""
    if type(value) in _PLAIN:
        return value
    if depth and type(value) in (list, tuple):
        return type(value)(_plain(item, depth - 1) for item in value)
    if depth and type(value) is dict:
        return {_plain(key, depth - 1): _plain(item, depth - 1) for key, item in value.items()}
    return str(value)
