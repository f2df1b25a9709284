"""Sends a worker's output, log records and events to the caller."""

import codecs
import ctypes
import dataclasses
import faulthandler
import io
import os
import pickle
import socket
import sys
from collections.abc import Sequence
from typing import Any

from oakum.core.events import Event, on_event
from oakum.core.locks import new_lock
from oakum.service import logs
from oakum.service.current import OUTSIDE, Scope, scope
from oakum.service.logs import Log, LogSettings, Output
from oakum.service.protocol import Note, Record
from oakum.service.transport.channel import Channel, File

_LINE_BUFFERED = 1
_LONGEST_LINE = 8192


class Forwarder:
    """What a request says travels ahead of its reply, so its client has it first. The rest is the owner's.

    Stderr, and native code's stdout, go through the supervisor's pipes, which still work in a crash.
    """

    def __init__(self, channel: Channel) -> None:
        self.is_forked = self.uses_pipes = False
        self._channel = channel
        self._lock = new_lock()
        self._log_settings: LogSettings | None = None

    def install(self, log_settings: LogSettings) -> None:
        os.register_at_fork(after_in_child=lambda: setattr(self, "is_forked", True))
        faulthandler.enable(2)
        libc = ctypes.CDLL(None)
        libc.setvbuf(ctypes.c_void_p.in_dll(libc, "stdout"), None, _LINE_BUFFERED, ctypes.c_size_t(0))
        self.stdout = io.TextIOWrapper(_Stdout(self), "utf-8", "backslashreplace", write_through=True)
        sys.stdout = self.stdout
        unbuffered = io.FileIO(2, "w", closefd=False)
        sys.stderr = io.TextIOWrapper(unbuffered, "utf-8", "backslashreplace", write_through=True)
        logs.forward(log_settings, self._log)
        on_event(self.note_event)
        self._log_settings = log_settings

    def follow_callers(self) -> None:
        """For a request that has levels of its own. Until one has, logging is left as fast as it was."""
        if settings := self._log_settings:
            logs.follow_callers(settings)
            self._log_settings = None

    def stop(self) -> None:
        """From now on output goes through the pipes, which work until the process has gone."""
        self.flush()
        self.uses_pipes = True

    def _log(self, log: Log) -> bool:
        self.note(log)
        return not self.is_forked

    def note(self, note: object, own: Scope | None = None) -> None:
        self.tell(Note(pickle.dumps(note), None, (own or scope.get()).ticket))

    def note_event(self, event: Event) -> None:
        if len(requests := (own := scope.get()).requests) == 1:
            event = dataclasses.replace(event, request_id=requests[0].id)
        self.tell(Note(pickle.dumps(event), event.kind, own.ticket))

    def tell(self, message: Record, files: Sequence[File] = ()) -> None:
        """Sends to the supervisor, from any thread."""
        if not self.is_forked:
            with self._lock:
                self._channel.send(message, files)

    def hang_up(self) -> None:
        self._channel.socket.shutdown(socket.SHUT_RDWR)

    def flush(self) -> None:
        """This thread's or task's unfinished line, and the owner's."""
        for each in (scope.get(), OUTSIDE):
            if each.line:
                self.send_line(each)

    def send_line(self, own: Scope) -> None:
        if self.is_forked:
            return
        with self._lock:
            text, size = codecs.utf_8_decode(
                bytes(own.line), "replace", False
            )  # It may end in half a letter.
            del own.line[:size]
            if text:
                self.note(Output("stdout", text), own)


class _Stdout(io.RawIOBase):
    name = "<stdout>"

    def __init__(self, forwarder: Forwarder) -> None:
        self._forwarder = forwarder

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return 1

    def write(self, data: Any) -> int:
        if self._forwarder.is_forked or self._forwarder.uses_pipes:
            return os.write(1, data)
        own, data = scope.get(), bytes(data)
        own.line.extend(data)
        if b"\n" in data or b"\r" in data or len(own.line) > _LONGEST_LINE:
            self._forwarder.send_line(own)
        return len(data)

    def flush(self) -> None:
        self._forwarder.send_line(scope.get())
