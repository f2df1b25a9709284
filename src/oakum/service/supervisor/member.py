"""One worker process, as the supervisor sees it."""

import codecs
import itertools
import os
import socket
import time

from oakum.service import board, processes
from oakum.service.messages import Leave, Output, PackedError, Ping, Problem
from oakum.service.stderr import Tail
from oakum.service.wire import Wire, close_all, pair

LOADING, ACTIVE, STANDBY, LEAVING = "loading", "active", "standby", "leaving"

_PING_SECONDS = 1.0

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
        self._tail, self._decoder = Tail(), codecs.getincrementaldecoder("utf-8")("replace")
        self._pings = 0
        self._heard_at = self._pinged_at = self.since

        near, far = pair()
        self.wire = Wire(near)
        self.store_socket, store_far = pair(socket.SOCK_SEQPACKET)
        self.board_descriptor = board.create()
        self.board = board.view(self.board_descriptor)
        (stdout, stdout_far), (stderr, stderr_far) = os.pipe(), os.pipe()
        self.pipes = {stdout: "stdout", stderr: "stderr"}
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
        phase = self.board[board.PHASE]
        try:
            data = os.read(pipe, 1 << 16)  # All that a pipe holds.
        except BlockingIOError:
            return None
        stream = self.pipes[pipe]
        if not data:
            del self.pipes[pipe]
            os.close(pipe)
        text = (
            self._tail.add(data, phase) if stream == "stderr" else self._decoder.decode(data, final=not data)
        )
        return Output(stream, text) if text else None

    @property
    def stderr(self) -> str:
        return self._tail.text(self.board[board.PHASE])

    def problem(self, kind: str, text: str, cause: PackedError | None = None) -> Problem:
        return Problem(kind, text + self._tail.quote(self.board[board.PHASE]), self.device, cause)

    def close(self) -> None:
        self.wire.close()
        close_all([*self.pipes, self.board_descriptor])
        self.pipes.clear()
