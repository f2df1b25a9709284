"""Where a connection finds its supervisor."""

import contextlib
import os
import socket
import subprocess
import sys
from typing import Protocol

from oakum.service import code, processes
from oakum.service.messages import Plan, Recipe
from oakum.service.wire import close_all, pair, send_with_descriptors

_SUPERVISOR = "oakum.service.supervisor.main"


class Source(Protocol):
    """What a connection needs of an ``Origin``. A client of ``oakum serve`` has another kind."""

    is_owner: bool

    def connect(self) -> socket.socket: ...
    def reap(self, *, kill: bool = False) -> str: ...
    def disown(self) -> None: ...
    def close(self) -> None: ...


class Origin:
    """A process that holds the door becomes a caller by passing a socket through it.

    The process that made the service owns the supervisor, and starts another behind the same door if it
    dies. Forked children only knock.
    """

    def __init__(self, plan: Plan, recipe: Recipe) -> None:
        processes.reserve_standard_descriptors()
        self.is_owner = True
        self._door, self._far_door = pair(socket.SOCK_SEQPACKET)
        self._sealed = [processes.seal(plan), processes.seal(recipe), code.create(), os.open(".", os.O_PATH)]
        self._path = [entry for entry in sys.path if isinstance(entry, str)]
        with contextlib.suppress(FileNotFoundError):  # The working directory has been removed.
            self._path = [entry or os.getcwd() for entry in self._path]
        self._umask = os.umask(0o077)
        os.umask(self._umask)
        self._environment = dict(os.environ)
        self._environment.pop("OAKUM_RECORDING", None)  # Workers' events are recorded as they arrive here.
        self._supervisor: subprocess.Popen[bytes] | None = None

    def connect(self, *, as_guest: bool = False) -> socket.socket:
        """Raises ``OSError`` if the service has closed, or no process can be started."""
        near, far = pair()
        try:
            with far:
                if self.is_owner and not as_guest:
                    descriptors = [far.fileno(), self._far_door.fileno(), *self._sealed[:-1]]
                    directory = f"/proc/self/fd/{self._sealed[-1]}"
                    self._supervisor = processes.launch(
                        _SUPERVISOR,
                        descriptors,
                        self._path,
                        self._environment,
                        cwd=directory,
                        umask=self._umask,
                    )
                else:
                    send_with_descriptors(self._door, b"k", [far.fileno()])
        except BaseException:
            near.close()
            raise
        return near

    def reap(self, *, kill: bool = False) -> str:
        """Waits for a supervisor that has hung up, and says how it ended."""
        supervisor, self._supervisor = self._supervisor, None
        if supervisor is None:
            return "has gone"
        if kill:
            supervisor.kill()
        return processes.describe_exit(supervisor.wait())

    def disown(self) -> None:
        """In a forked child."""
        self.is_owner = False
        if self._supervisor is not None:
            self._supervisor.returncode = 0
            self._supervisor = None
        self._far_door.close()
        close_all(self._sealed)
        self._sealed = []

    def close(self) -> None:
        self.disown()
        self._door.close()
