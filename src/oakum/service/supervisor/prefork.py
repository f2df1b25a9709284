"""A process that is forked ahead, starts the driver, and waits to become the next worker."""

import contextlib
import os
import time

from oakum.service import board, processes, protocol
from oakum.service.supervisor.loop import WatchedChannel
from oakum.service.transport.channel import Channel, File, pair

_EXIT_SECONDS = 1.0


class Prefork:
    """Raises ``OSError`` if there are no descriptors for it."""

    def __init__(self, template: WatchedChannel) -> None:
        near, far = pair()
        board_file = board.create()
        self._board, self._channel = board.view(board_file), Channel(near, protocol.from_worker)
        template.tell(protocol.Prefork(), [far, board_file])

    @property
    def pid(self) -> int:
        """0 until it has been forked, and once it has exited."""
        return self._board[board.PID]

    def note_exit(self, pid: int) -> None:
        if pid == self.pid:
            self._board[board.PID] = 0
            self._channel.socket.close()

    def become(self, order: protocol.Fork, files: list[File]) -> bool:
        """False if there is no process to take the order."""
        # It sends nothing, so its channel is readable only once it has died.
        if not self.pid or self._channel.wait(seconds=0) or self._channel.post(order, files):
            return False
        board.view(files[2])[board.PID] = self.pid
        return True

    def kill(self) -> None:
        self._channel.socket.close()  # First, so that one which is forked later exits at once.
        if self.pid:
            processes.kill_group(self.pid)

    def await_exit(self) -> None:
        """After ``kill``. One that is not yet this process's child has not started the driver."""
        deadline = time.monotonic() + _EXIT_SECONDS
        with contextlib.suppress(ChildProcessError):
            while self.pid and not os.waitpid(self.pid, os.WNOHANG)[0] and time.monotonic() < deadline:
                time.sleep(0.001)
