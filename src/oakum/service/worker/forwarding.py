"""Sends a worker's output, log records and events to the caller."""

import codecs
import contextlib
import ctypes
import faulthandler
import io
import os
import pickle
import socket
import sys
import threading
from collections.abc import Sequence
from typing import Any

from oakum.core.events import Event, on_event
from oakum.core.locks import new_lock
from oakum.service import logs
from oakum.service.logs import Log, LogSettings, Output
from oakum.service.protocol import Note, Record
from oakum.service.transport.channel import Channel, File

_LINE_BUFFERED = 1


class Forwarder:
    """What a request says travels ahead of its reply, so its client has it first. The rest is the owner's.

    Stderr, and native code's stdout, go through the supervisor's pipes, which still work in a crash.
    """

    def __init__(self, channel: Channel) -> None:
        self.is_in_request = self.is_forked = self.uses_pipes = False
        self._channel = channel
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
        self.is_in_request, self.uses_pipes = False, True

    def _log(self, log: Log) -> bool:
        self.note(log)
        return not self.is_forked

    def note(self, note: object) -> None:
        is_the_requests = self.is_in_request and threading.get_ident() == self._thread
        self.tell(Note(pickle.dumps(note), note.kind if isinstance(note, Event) else None, is_the_requests))

    def tell(self, message: Record, files: Sequence[File] = ()) -> None:
        """Sends to the supervisor, from any thread."""
        if not self.is_forked:
            with self._lock:
                self._channel.send(message, files)

    def hang_up(self) -> None:
        self._channel.socket.shutdown(socket.SHUT_RDWR)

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
