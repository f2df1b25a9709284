"""One worker's process, as the supervisor sees it: its channel, its pipes and its board."""

import codecs
import os
from collections.abc import Callable
from functools import partial

from oakum.service import board, processes, protocol
from oakum.service.logs import Output
from oakum.service.scheduling.state import Notice, Progress, Worker
from oakum.service.stderr import Tail
from oakum.service.supervisor import stacks
from oakum.service.supervisor.assignments import Assignments, PageRows
from oakum.service.supervisor.loop import Loop, WatchedChannel
from oakum.service.transport.channel import File, pair


class WorkerProcess:
    """Raises ``OSError`` if there are no descriptors for it."""

    def __init__(
        self,
        loop: Loop,
        worker: Worker,
        rows: PageRows,
        on_readable: Callable[[], object],
        on_output: Callable[[Output], None],
    ) -> None:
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
        self.assignments = Assignments(worker, self.board, self.channel, rows)
        self.read_pipes(True)

    @property
    def pid(self) -> int:
        """0 until it has been forked."""
        return self.board[board.PID]

    def progress(self, now: float) -> Progress:
        started = self.assignments.progress()
        is_late = any(deadline <= now for deadline, _ in started.values()) and not self.board[board.UNWANTED]
        return Progress(started, (stacks.ask(self.pid, self.board) if is_late else "") + self.quote())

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
