"""One worker's process, as the supervisor sees it: its channel, its pipes and its board."""

import codecs
import math
import os
from collections.abc import Callable
from functools import partial

from oakum.service import board, processes, protocol
from oakum.service.logs import Output
from oakum.service.protocol import Reply
from oakum.service.scheduling.state import Notice, Progress, Worker
from oakum.service.stderr import Tail
from oakum.service.supervisor.loop import Loop, WatchedChannel
from oakum.service.transport.channel import File, pair


class WorkerProcess:
    """Raises ``OSError`` if there are no descriptors for it."""

    def __init__(
        self,
        loop: Loop,
        worker: Worker,
        row: int,
        on_readable: Callable[[], object],
        on_output: Callable[[Output], None],
    ) -> None:
        self.worker, self.row = worker, row
        """``row`` is its place on the status page."""
        self.reply: tuple[Reply, list[File] | None] | None = None
        """The one that it has just sent."""
        self.arena: list[File] = []
        """The file of its large results. All that are waiting for a slow client share one descriptor."""
        self._loop, self._on_output = loop, on_output
        self._tail, self._decoder = Tail(), codecs.getincrementaldecoder("utf-8")("replace")
        near, far = pair()
        self.store_socket, store_far = pair()
        board_file = board.create()
        self.board = board.view(board_file)
        stdout, stdout_far = map(File, os.pipe())
        stderr, stderr_far = map(File, os.pipe())
        self.far_ends = [far, store_far, board_file, stdout_far, stderr_far]
        self._pipes = {"stdout": stdout, "stderr": stderr}
        for pipe in self._pipes.values():
            os.set_blocking(pipe.fd, False)
        self.channel = WatchedChannel(loop, near, protocol.from_worker, on_readable)
        self.read_pipes(True)

    @property
    def pid(self) -> int:
        """0 until it has been forked."""
        return self.board[board.PID]

    @property
    def has_started(self) -> bool:
        request = self.worker.request
        return request is not None and self.board[board.STARTED] == request.serial

    def progress(self) -> Progress:
        has_started, deadline = self.has_started, self.board[board.DEADLINE] / 1e9 or math.inf
        return Progress(has_started, deadline, self.board[board.PAUSED] / 1e9 or math.inf, self.quote())

    def notify(self, notice: Notice) -> None:
        for cell, value in enumerate(notice, board.ALLOWANCE):
            self.board[cell] = value

    def kill(self) -> bool:
        """Returns whether there was a process to kill. One that is forked later exits at once."""
        self.board[board.UNWANTED] = 1
        if pid := self.pid:
            processes.kill_group(pid)
        return bool(pid)

    def stderr(self) -> str:
        """What the present request, or the load, has written."""
        self.drain_pipes()
        return self._tail.text(self.board[board.PHASE])

    def quote(self) -> str:
        self.drain_pipes()
        return self._tail.quote(self.board[board.PHASE])

    def read_pipes(self, is_read: bool) -> None:
        for name, pipe in self._pipes.items():
            self._loop.watch(pipe.fd, partial(self._read, name) if is_read else None)

    def drain_pipes(self) -> None:
        for name in list(self._pipes):
            self._read(name)

    def close(self) -> None:
        self.channel.close()
        self.read_pipes(False)
        self._pipes.clear()
        self.far_ends.clear()

    def _read(self, name: str) -> None:
        phase = self.board[board.PHASE]
        try:
            data = os.read(self._pipes[name].fd, 1 << 16)  # All that a pipe holds.
        except BlockingIOError:
            return
        if not data:
            self._loop.watch(self._pipes[name].fd, None)
            del self._pipes[name]
        if (
            text := self._tail.add(data, phase)
            if name == "stderr"
            else self._decoder.decode(data, final=not data)
        ):
            self._on_output(Output(name, text))
