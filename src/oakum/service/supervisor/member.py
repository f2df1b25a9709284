"""One worker process, as the supervisor sees it."""

import codecs
import itertools
import os
import re
import socket
import time

from oakum.service import board, processes
from oakum.service.messages import Leave, Output, PackedError, Ping, Problem
from oakum.service.wire import Wire, close_all, pair

LOADING, ACTIVE, STANDBY, LEAVING = "loading", "active", "standby", "leaving"

_PING_SECONDS = 1.0
_KEPT_STDERR = 16 << 10
_QUOTED_LINES = 30
_QUOTED_WIDTH = 400

_numbers = itertools.count(1)


class Member:
    def __init__(self, device: str, attempt: int) -> None:
        self.number = next(_numbers)
        self.device = device
        self.attempt = attempt
        """How many rounds of loading had failed when it was started."""
        self.role = LOADING
        self.since = time.monotonic()
        """When it was started, or became ready."""
        self.kill_at: float | None = None
        self.killed: float | None = None
        self.has_loaded = False
        self.was_dismissed = self.parks = False
        self.is_accounted_for = False
        """Whether its end has been announced, or counted as a failed load."""
        self.load_error: PackedError | None = None
        self.share = 0
        """Its part of the limit, which goes on its board once no predecessor holds that memory."""
        self.stderr = ""
        self._pings = 0
        self._heard_at = self._pinged_at = self.since

        near, far = pair()
        self.wire = Wire(near)
        self.store_socket, store_far = pair(socket.SOCK_SEQPACKET)
        self.board_descriptor = board.create()
        self.board = board.view(self.board_descriptor)
        (stdout, stdout_far), (stderr, stderr_far) = os.pipe(), os.pipe()
        decoder = codecs.getincrementaldecoder("utf-8")
        self.pipes = {stdout: ("stdout", decoder("replace")), stderr: ("stderr", decoder("replace"))}
        for pipe in self.pipes:
            os.set_blocking(pipe, False)
        board_far = os.dup(self.board_descriptor)
        self.far_ends = [far.detach(), store_far.detach(), board_far, stdout_far, stderr_far]

    @property
    def pid(self) -> int:
        """0 until it has been forked."""
        return self.board[board.PID]

    @property
    def running(self) -> tuple[int, int] | None:
        """The caller and ticket of the request that has started."""
        ticket = self.board[board.TICKET]
        return (self.board[board.CALLER], ticket) if ticket else None

    @property
    def is_finishing(self) -> bool:
        """Whether it has been dismissed, and a request that will be answered is still running."""
        return self.role == LEAVING and not (self.killed or self.is_accounted_for) and bool(self.running)

    @property
    def is_lingering(self) -> bool:
        """Finishing a stream, which may be paused for good, even by a thread that waits for a restart."""
        return self.is_finishing and bool(self.board[board.STREAMING])

    @property
    def deadline(self) -> float | None:
        return self.board[board.DEADLINE] / 1e9 or None

    def silence(self, now: float) -> float:
        """For how long it has neither run a request nor answered a ping."""
        has_answered = self.board[board.PONG] == self._pings
        if has_answered and not self.running and now >= self._pinged_at + _PING_SECONDS:
            self._pings, self._pinged_at = self._pings + 1, now
            self.wire.post(Ping(self._pings))
        if has_answered or self.running:
            self._heard_at = now
        return now - max(self._heard_at, self.board[board.FINISHED] / 1e9)

    def dismiss(self, *, park: bool = False) -> None:
        """It finishes the request that ``running`` shows after this, starts no other, and exits."""
        self.role, self.was_dismissed, self.parks = LEAVING, True, self.parks or park
        self.board[board.DISMISSED] = 1
        self.wire.post(Leave(park))  # The system call also orders that write before later reads.

    def kill(self) -> None:
        self.role, self.kill_at = LEAVING, None
        self.killed = self.killed or time.monotonic()
        if self.pid:
            processes.kill_group(self.pid)

    def read(self, pipe: int) -> Output | None:
        if pipe not in self.pipes:
            return None
        try:
            data = os.read(pipe, 1 << 16)  # All that a pipe holds.
        except BlockingIOError:
            return None
        stream, decoder = self.pipes[pipe]
        if not data:
            del self.pipes[pipe]
            os.close(pipe)
        text = decoder.decode(data, final=not data)
        if stream == "stderr":
            self.stderr = (self.stderr + text)[-_KEPT_STDERR:]
        return Output(stream, text) if text else None

    def problem(self, kind: str, text: str, cause: PackedError | None = None) -> Problem:
        """Adds the end of its stderr, with nothing in it that a terminal would obey."""
        # After a crash, the useful lines come before a list of every native module.
        lines = [line for line in self.stderr.splitlines() if line.strip() and not _is_noise(line)]
        quoted = [re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", line[:_QUOTED_WIDTH]) for line in lines]
        if len(quoted) > _QUOTED_LINES:
            start = next(
                (at for at, line in enumerate(quoted) if line.startswith("Fatal Python error")), None
            )
            start = len(quoted) - _QUOTED_LINES if start is None else max(0, start - _QUOTED_LINES // 2)
            quoted = quoted[start : start + _QUOTED_LINES]
        if quoted:
            text += "\nThe end of the worker's stderr:\n" + "\n".join(f"  {line}" for line in quoted)
        return Problem(kind, text, self.device, cause)

    def close(self) -> None:
        self.wire.close()
        close_all([*self.pipes, self.board_descriptor])
        self.pipes.clear()


def _is_noise(line: str) -> bool:
    return line.startswith("Extension modules:")
