"""The trace file: a JSON array with one record on each line, which several processes append to.

A record goes out in one write, at once, so nothing piles up in memory and a crash loses nothing. The file
then lacks only its closing bracket, which the format allows.
"""

import contextlib
import fcntl
import json
import mmap
import os
import stat
import weakref
from collections.abc import Mapping
from typing import Self

from oakum.core import memfd
from oakum.core.errors import InUse
from oakum.core.locks import ProcessLock, lock_within

Record = Mapping[str, object]

# The pass is a small file in memory that lets other processes join: a mark, a state byte, and a path.
_MARK = b"oakum-timeline"
_STATE = len(_MARK)
_OPEN, _STOPPED = 1, 0
# For another process to finish its write, before the closing bracket. It may be frozen.
_CLOSE_SECONDS = 1.0
# Room for the record before a torn one, and for what other processes have appended after it.
_OTHERS_BYTES = 1 << 20
# One for all files. A lock on a pass is the process's, so any thread's unlock or close of the pass ends it.
_lock = ProcessLock()


class TraceFile:
    def __init__(self, descriptor: int, ticket: int, shared: mmap.mmap, maker: int | None = None) -> None:
        self._descriptor, self._pass, self._shared, self._maker = descriptor, ticket, shared, maker

    @classmethod
    def create(cls, path: str | os.PathLike[str], first: Record) -> Self:
        """Replaces what the file held. Raises ``OSError``, or ``InUse`` if it is being recorded to."""
        with contextlib.ExitStack() as undo:
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
            undo.callback(os.close, descriptor)
            if stat.S_ISREG(os.fstat(descriptor).st_mode):
                if not lock_within(0, fcntl.flock, descriptor):
                    raise InUse(
                        f"Another recording is being written to {os.fspath(path)!r}. Choose another file."
                    )
                os.ftruncate(descriptor, 0)
            _write_all(descriptor, f"[\n{_encode(first)}".encode())
            ticket = memfd.create(_MARK.decode())
            undo.callback(os.close, ticket)
            os.write(ticket, _MARK + bytes([_OPEN]) + os.fsencode(f"/proc/{os.getpid()}/fd/{descriptor}"))
            made = cls(descriptor, ticket, mmap.mmap(ticket, 0), os.getpid())
            undo.pop_all()
        return made

    @classmethod
    def join(cls, address: str) -> Self | None:
        """Opens another process's file by its ``address``. None if that recording is over."""
        with _lock.here, contextlib.suppress(OSError), contextlib.ExitStack() as undo:
            # In another container the pid may be this process's, and closing a file drops its locks on it.
            if f"memfd:{_MARK.decode()}" not in os.readlink(address):
                return None
            ticket = os.open(address, os.O_RDWR)
            undo.callback(os.close, ticket)
            if os.read(ticket, _STATE + 1) == _MARK + bytes([_OPEN]):
                shared = mmap.mmap(ticket, 0)
                joined = cls(os.open(shared[_STATE + 1 :], os.O_WRONLY | os.O_APPEND), ticket, shared)
                undo.pop_all()
                return joined
        return None

    @property
    def address(self) -> str:
        return f"/proc/{self._maker}/fd/{self._pass}"

    @property
    def is_open(self) -> bool:
        return self._shared[_STATE] == _OPEN

    def size(self) -> int:
        return os.fstat(self._descriptor).st_size

    def write(self, *records: Record) -> None:
        """Does nothing once the file has stopped. If the disk refuses, it stops and raises ``OSError``."""
        data = "".join(f",\n{_encode(record)}" for record in records).encode()
        with _lock.here:
            if not self.is_open:
                return
            try:
                if self._maker == os.getpid():
                    _write_all(self._descriptor, data)
                else:
                    self._write_before_the_end(data)
            except OSError:
                self.stop()
                with contextlib.suppress(OSError):  # It is a pipe, or cannot be read back.
                    _drop_torn_record(self._descriptor, len(data))
                raise

    def stop(self) -> None:
        """For every process."""
        self._shared[_STATE] = _STOPPED

    def leave(self) -> None:
        """For a process that has joined. A forked child may call it."""
        shared, self._shared = (
            self._shared,
            mmap.mmap(-1, _STATE + 1),
        )  # A state of its own, which is stopped.
        weakref.finalize(
            self, _let_go, shared, self._descriptor, self._pass
        )  # A write may be using them now.

    def close(self) -> None:
        """Only its maker ends the file. A forked child that leaves the same block changes nothing."""
        with _lock.here:
            if self._maker != os.getpid():
                return
            self._maker = None
            self.stop()
            lock_within(_CLOSE_SECONDS, fcntl.lockf, self._pass)
            # If the disk is full the file stays as a crash would leave it.
            with contextlib.suppress(OSError):
                _write_all(self._descriptor, b"\n]\n")
            with contextlib.suppress(OSError):  # Forked children would keep the lock.
                fcntl.flock(self._descriptor, fcntl.LOCK_UN)
            os.close(self._pass)
            os.close(self._descriptor)

    def _write_before_the_end(self, data: bytes) -> None:
        """The maker waits for this lock before it writes the closing bracket."""
        fcntl.lockf(self._pass, fcntl.LOCK_SH)
        try:
            if self.is_open:
                _write_all(self._descriptor, data)
        finally:
            fcntl.lockf(self._pass, fcntl.LOCK_UN)


_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def _let_go(shared: mmap.mmap, *descriptors: int) -> None:
    with _lock.here:
        shared.close()
        for descriptor in descriptors:
            os.close(descriptor)


def _drop_torn_record(descriptor: int, size: int) -> None:
    """Cuts the file after the last whole record before the write of ``size`` bytes that failed."""
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        return
    with open(f"/proc/self/fd/{descriptor}", "rb") as file:
        file.seek(max(0, os.fstat(descriptor).st_size - size - _OTHERS_BYTES))
        end = len(file.readline().rstrip(b",\n")) and file.tell() - len(b",\n")
        for line in file:
            record = line.rstrip(b",\n")
            try:
                json.loads(record)
            except ValueError:
                break
            end = file.tell() - len(line) + len(record)
    os.ftruncate(descriptor, end)


def _write_all(descriptor: int, data: bytes) -> None:
    while data:
        data = data[os.write(descriptor, data) :]
