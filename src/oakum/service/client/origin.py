"""Where a session's connections come from: a supervisor of its own, its parent's, or a server's."""

import contextlib
import os
import socket
import subprocess
import sys

from oakum.core.errors import Unavailable
from oakum.recovery.slots import lend
from oakum.service import code, greeting, processes, protocol, status
from oakum.service.client.connection import Connection
from oakum.service.protocol import Plan
from oakum.service.settings import Settings
from oakum.service.transport.blocks import naming_limits
from oakum.service.transport.channel import File, Socket, pair

_SUPERVISOR = "oakum.service.supervisor.main"


class Owner:
    """The process that made the service. It starts the supervisor, and another if that one dies."""

    def __init__(self, settings: Settings, listener: socket.socket | None) -> None:
        self._return_slots = lend(settings.slots, settings.own_slots, settings.plan.name)
        processes.reserve_standard_descriptors()
        self.plan, self.name, self._listener = settings.plan, settings.plan.name, listener
        with naming_limits(f"Starting {self.name}"):
            self.version = [processes.seal(settings.recipe), File(code.create())], settings.preload
            """The files and the imports that the next supervisor starts from."""
            self.page, self._page_file = status.create(self.name, None)
            self._forks, self._far_forks = pair()
            self._directory = File(os.open(".", os.O_PATH))
        self._path = [entry for entry in sys.path if isinstance(entry, str)]
        with contextlib.suppress(FileNotFoundError):  # The working directory has been removed.
            self._path = [entry or os.getcwd() for entry in self._path]
        self._umask = os.umask(0o077)
        os.umask(self._umask)
        self._environment = dict(os.environ)
        self._environment.pop("OAKUM_RECORDING", None)  # Workers' events are recorded as they arrive here.
        self._supervisor: subprocess.Popen[bytes] | None = None

    def connect(self) -> Connection:
        try:
            near, far = pair()
            version, preload = self.version
            files = [far, self._far_forks, self._page_file, processes.seal((self.plan, preload)), *version]
            if self._listener is not None and self._listener.fileno() >= 0:
                files.append(File(os.dup(self._listener.fileno())))
            directory = f"/proc/self/fd/{self._directory.fd}"
            self._supervisor = processes.launch(
                _SUPERVISOR, files, self._path, self._environment, cwd=directory, umask=self._umask
            )
        except OSError as error:
            raise Unavailable(f"{self.name} cannot be started ({error}). See `ulimit -a`.") from error
        return Connection(near, self.plan, self.page)

    def kill(self) -> None:
        if self._supervisor is not None:
            self._supervisor.kill()

    def reap(self) -> str:
        """Waits for a supervisor that has hung up, ends what its workers started, and says how it ended."""
        supervisor, self._supervisor = self._supervisor, None
        code = 0 if supervisor is None else supervisor.wait()
        for pid in filter(None, self.page.summary().pids) if code else ():
            processes.kill_group(pid)
        return processes.describe_exit(code)

    def turn_page(self, fault: str) -> None:
        """Other clients may still be reading the old one, to learn what became of their requests."""
        self.page, self._page_file = status.create(self.name, self.page)
        self.page.note_supervisor_died(fault)

    def bequeath(self) -> list[File]:
        return [File(os.dup(self._forks.fileno())), self._page_file, processes.seal(self.plan)]

    def for_fork(self) -> "Parent":
        if self._supervisor is not None:
            self._supervisor.returncode = 0  # It is no child of this process.
        parent = Parent(self._forks, self.plan, self.page)
        self.close()
        return parent

    def close(self) -> None:
        self._return_slots()
        for name in ("version", "_page_file", "_forks", "_far_forks", "_directory"):
            vars(self).pop(name, None)


class Parent:
    """For a fork of the owner. It passes a channel's end through a socket that every supervisor gets."""

    def __init__(self, forks: Socket, plan: Plan, page: status.Page) -> None:
        self.plan, self.name, self.page = plan, plan.name, page
        self._forks: Socket | None = forks

    def connect(self) -> Connection:
        try:
            if self._forks is None:
                raise BrokenPipeError
            near, far = pair()
            socket.send_fds(self._forks, [b"call"], [far.fd])
        except ConnectionError:
            raise Unavailable(f"{self.name} has been closed.") from None
        except OSError as error:
            raise Unavailable(f"{self.name} cannot be reached ({error}).") from None
        connection = Connection(near, self.plan, None)
        return connection

    def for_fork(self) -> "Parent":
        return self

    def close(self) -> None:
        self._forks = None


class Server:
    """For ``connect``. Each connection may be to another ``oakum serve``."""

    def __init__(self, path: str) -> None:
        self.name = path

    def connect(self) -> Connection:
        """Raises ``NotYet`` if a later try may do better."""
        processes.reserve_standard_descriptors()
        with naming_limits(f"Reaching {self.name}"):
            near, far = pair()
        greeting.greet(self.name, greeting.CALL, [far])
        del far
        channel = Connection(near, None, None)
        try:
            message, files = channel.await_message()  # It was sent before the answer to the greeting.
        except EOFError:
            raise greeting.NotYet(f"The service at {self.name} cannot be used: it hung up.") from None
        assert isinstance(message, protocol.Welcome)
        channel.welcome(message, files)
        return channel

    def read_page(self) -> status.Page:
        """Without becoming a client, so it works when there is no room for one."""
        return status.Page(greeting.greet(self.name, greeting.STATUS, [])[0])

    def for_fork(self) -> "Server":
        return self

    def close(self) -> None:
        pass


Origin = Owner | Parent | Server
