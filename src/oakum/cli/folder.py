"""Keeps the folder of ``oakum run`` for as long as anything can need it, and then removes it."""

import contextlib
import fcntl
import os
import signal
import time

from oakum.cli.launching import first_environment

_Process = tuple[bytes | None, str]

_POLL_SECONDS = 0.2
_TOUCH_SECONDS = 60.0
# For whoever is removing the folder to finish.
_SETTLE_SECONDS = 0.02


def keep(folder: str, ledger: str) -> None:
    """Leaves behind a process that looks after ``folder``, however this one ends.

    It also waits for every process that was started inside the run, since a daemon can outlive the command
    and load the driver later.
    """
    first = _birth("self"), str(os.getpid())
    contents = _Contents(folder, ledger)
    if go_between := os.fork():
        os.close(contents.ledger_descriptor)
        with contextlib.suppress(ChildProcessError):  # SIGCHLD is ignored.
            os.waitpid(go_between, 0)
        return
    try:
        os.setsid()
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        if os.fork() == 0:  # An orphan, so that the command finds no child that it did not start.
            _look_after(contents, first)
    finally:
        os._exit(0)


class _Contents:
    """A cleaner of temporary files would otherwise leave later children with no limit."""

    def __init__(self, folder: str, ledger: str) -> None:
        self.folder, self.ledger = folder, ledger
        self._links = {entry.path: os.readlink(entry.path) for entry in os.scandir(folder)}
        self.ledger_descriptor = os.open(ledger, os.O_CREAT | os.O_EXCL, 0o600)
        self._watched: int | None = None
        self._touched = time.monotonic()

    def restore(self) -> None:
        """Also asks for ``SIGIO`` when anything in the folder is next removed."""
        # The running processes count in the old file, which now has only this name.
        links = self._links | {self.ledger: f"/proc/{os.getpid()}/fd/{self.ledger_descriptor}"}
        if self._watched is None or not all(map(os.path.lexists, links)):
            if self._watched is not None:
                os.close(self._watched)
            self._watched = None
            os.makedirs(self.folder, 0o700, exist_ok=True)
            if os.lstat(self.folder).st_uid != os.getuid():
                return
            for path, target in links.items():
                with contextlib.suppress(FileExistsError):
                    os.symlink(target, path)
            self._watched = os.open(self.folder, os.O_RDONLY | os.O_DIRECTORY)
            # systemd's cleaner skips a locked folder.
            fcntl.flock(self._watched, fcntl.LOCK_SH | fcntl.LOCK_NB)
            fcntl.fcntl(self._watched, fcntl.F_NOTIFY, fcntl.DN_DELETE | fcntl.DN_MULTISHOT)
        if time.monotonic() > self._touched + _TOUCH_SECONDS:  # Other cleaners go by age.
            self._touched = time.monotonic()
            for path in (self.folder, *links):
                os.utime(path, follow_symlinks=False)


def _look_after(contents: _Contents, user: _Process | None) -> None:
    # A pipe's reader would otherwise wait for this process.
    for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {contents.ledger_descriptor}:
        with contextlib.suppress(OSError):
            os.close(descriptor)
    os.chdir("/")
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGIO])
    while user is not None:
        birth, process = user
        while birth is not None and _birth(process) == birth:
            with contextlib.suppress(OSError):  # The next round tries again.
                contents.restore()
            if signal.sigtimedwait([signal.SIGIO], _POLL_SECONDS):
                time.sleep(_SETTLE_SECONDS)
        # One look can miss a process that is forking into the background just then.
        user = _find_user(contents.ledger) or _find_user(contents.ledger)
    import shutil

    shutil.rmtree(contents.folder)


def _birth(process: str) -> bytes | None:
    """When the process began, which tells it from a later one with its number. None once it has ended."""
    try:
        with open(f"/proc/{process}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
    except OSError:
        return None
    return None if fields[0] == b"Z" else fields[19]


def _find_user(ledger: str) -> _Process | None:
    for process in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):  # It has gone, or is somebody else's.
            if ledger in first_environment(process).get("OAKUM_RUNS", "") and (birth := _birth(process)):
                return birth, process
    return None
