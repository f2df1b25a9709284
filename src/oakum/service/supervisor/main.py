"""The supervisor's process: its signals, its children and its parent."""

import contextlib
import os
import resource
import signal
import time
from functools import partial
from typing import NoReturn

from oakum.service import processes, status
from oakum.service.supervisor.supervisor import Supervisor
from oakum.service.supervisor.templates import Source
from oakum.service.supervisor.workers import Workers
from oakum.service.transport.channel import File, Socket


def main(
    owner: int, channel: int, forks: int, page: int, plan: int, recipe: int, archive: int, listener: int = -1
) -> NoReturn:
    processes.take_role("oakum-super")
    processes.adopt_orphans()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    signals, far = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(far, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    settings, preload = processes.read_sealed(File(plan))
    sockets = Socket(channel), Socket(forks), Socket(listener) if listener >= 0 else None
    supervisor = Supervisor(
        settings, Source(File(recipe), File(archive), preload), File(page), *sockets, Workers
    )
    supervisor.loop.watch(signals, partial(_reap, supervisor, signals))
    # The owner's forked children may keep its channel open.
    supervisor.run(lambda: os.getppid() == owner)
    deadline = time.monotonic() + status.BEAT_SECONDS
    with contextlib.suppress(ChildProcessError):  # Once all that the workers had started has gone.
        while time.monotonic() < deadline:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                time.sleep(0.002)
    os._exit(0)


def _reap(supervisor: Supervisor, signals: int) -> None:
    os.read(signals, 4096)
    with contextlib.suppress(ChildProcessError):
        while (found := os.waitpid(-1, os.WNOHANG))[0]:
            supervisor.workers.note_exit(found[0], os.waitstatus_to_exitcode(found[1]))
            supervisor.act()
