"""Removes the folder of ``oakum run`` once nothing can need it."""

import contextlib
import os
import signal
import time

from oakum.cli.launching import first_environment

_Process = tuple[bytes | None, str]

_POLL_SECONDS = 0.2


def remove_when_unused(folder: str, variable: str, value: str) -> None:
    """Leaves behind a process that removes ``folder``, however this one ends.

    It also waits for every process that was started with ``variable`` set to ``value``, since a daemon can
    outlive the command and load the driver later.
    """
    first = _birth("self"), str(os.getpid())
    if go_between := os.fork():
        with contextlib.suppress(ChildProcessError):  # SIGCHLD is ignored.
            os.waitpid(go_between, 0)
        return
    try:
        os.setsid()
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        if os.fork() == 0:  # An orphan, so that the command finds no child that it did not start.
            _clean_up(os.path.abspath(folder), first, variable, value)
    finally:
        os._exit(0)


def _clean_up(folder: str, user: _Process | None, variable: str, value: str) -> None:
    # A pipe's reader would otherwise wait for this process.
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            os.close(descriptor)
    os.chdir("/")
    while user is not None:
        birth, process = user
        while birth is not None and _birth(process) == birth:
            time.sleep(_POLL_SECONDS)
        # One look can miss a process that is forking into the background just then.
        user = _find_user(variable, value) or _find_user(variable, value)
    import shutil

    shutil.rmtree(folder)


def _birth(process: str) -> bytes | None:
    """When the process began, which tells it from a later one with its number. None once it has ended."""
    try:
        with open(f"/proc/{process}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
    except OSError:
        return None
    return None if fields[0] == b"Z" else fields[19]


def _find_user(variable: str, value: str) -> _Process | None:
    for process in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):  # It has gone, or is somebody else's.
            if first_environment(process).get(variable) == value and (birth := _birth(process)):
                return birth, process
    return None
