"""Sends a worker's output, log records and events to the caller."""

import codecs
import contextlib
import ctypes
import faulthandler
import io
import os
import sys
import threading
from typing import Any

from oakum.core.events import on_event
from oakum.core.locks import new_lock
from oakum.service import frames, logs
from oakum.service.messages import Log, LogSettings, Output
from oakum.service.wire import Wire
from oakum.service.worker.link import Link

_LINE_BUFFERED = 1


class Forwarder:
    """What a request says travels ahead of its reply, so the caller has it first. The rest goes by the wire.

    Stderr, and native code's stdout, go through the supervisor's pipes, which still work in a crash.
    """

    def __init__(self, wire: Wire) -> None:
        self.link: Link | None = None
        """Set while a request runs."""
        self.is_forked = self.uses_pipes = False
        self._wire = wire
        self._thread = threading.get_ident()
        self._lock = new_lock()

    def install(self, log_settings: LogSettings) -> None:
        os.register_at_fork(after_in_child=lambda: setattr(self, "is_forked", True))
        faulthandler.enable(2)
        libc = ctypes.CDLL(None)
        libc.setvbuf(ctypes.c_void_p.in_dll(libc, "stdout"), None, _LINE_BUFFERED, ctypes.c_size_t(0))
        self.stdout = io.TextIOWrapper(_Stdout(self), "utf-8", "backslashreplace", line_buffering=True)
        sys.stdout = self.stdout
        unbuffered = io.FileIO(2, "w", closefd=False)
        sys.stderr = io.TextIOWrapper(unbuffered, "utf-8", "backslashreplace", write_through=True)
        logs.forward(log_settings, self._log)
        on_event(self.note)

    def stop(self) -> None:
        """From now on output goes through the pipes, which work until the process has gone."""
        self.flush()
        self.link, self.uses_pipes = None, True

    def _log(self, log: Log) -> bool:
        self.note(log)
        return not self.is_forked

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
        if self._forwarder.is_forked or self._forwarder.uses_pipes:
            return os.write(1, data)
        self._forwarder.note(Output("stdout", self._decoder.decode(bytes(data))))
        return len(data)
