"""Starts a command so that it, and whoever started it, can hardly tell that Oakum came between."""

import os
import signal
import sys
from collections.abc import Callable
from typing import NoReturn

_SENT_BY_THE_KERNEL = 0x80
_SET_PARENT_DEATH_SIGNAL = 1
# The terminal stops and continues the whole process group, this process included.
_NOT_FORWARDED = {signal.SIGKILL, signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}


def first_environment(process: str) -> dict[str, str]:
    """The variables that a process was started with. Python adds to its own in the C locale."""
    with open(f"/proc/{process}/environ", "rb") as file:
        entries = (os.fsdecode(entry).partition("=") for entry in file.read().split(b"\0"))
    return {name: value for name, equals, value in entries if name and equals}


def become(command: list[str], environment: dict[str, str]) -> NoReturn:
    """Replaces this process. If it cannot, the exit status is a shell's."""
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        missing = isinstance(error, FileNotFoundError)
        advice = "Check its name and PATH" if missing else "Make it executable, or name its interpreter first"
        print(
            f"oakum run: cannot run {command[0]!r}: {error.strerror}. {advice}.", file=sys.stderr, flush=True
        )
        os._exit(127 if missing else 126)


def supervise(command: list[str], environment: dict[str, str], started: Callable[[], None]) -> int:
    """Runs the command as a child, passes signals on to it, and returns its wait status.

    ``started`` may start threads: the fork is over by then, and they inherit a mask that leaves signals here.
    """
    import ctypes

    awaited = signal.valid_signals() - _NOT_FORWARDED
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it were ignored, the status would be lost.
    parent = os.getpid()
    if (child := os.fork()) == 0:
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, ctypes.c_ulong(signal.SIGKILL))
        if os.getppid() != parent:
            os._exit(1)
        signal.signal(signal.SIGCHLD, on_child)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        become(command, environment)
    started()
    while True:
        received = signal.sigwaitinfo(awaited)
        if received.si_signo == signal.SIGCHLD:
            ended, status = os.waitpid(child, os.WNOHANG)
            if ended:
                return status
        elif not _reached_the_group(received):
            os.kill(child, received.si_signo)


def _reached_the_group(received: signal.struct_siginfo) -> bool:
    """A terminal signals the whole group, but tells only a session's leader of a hang-up."""
    hung_up = received.si_signo == signal.SIGHUP and os.getsid(0) == os.getpid()
    return received.si_code == _SENT_BY_THE_KERNEL and not hung_up


def end_as(status: int) -> NoReturn:
    """Exits with that wait status, or dies of its signal."""
    code = os.waitstatus_to_exitcode(status)
    if code < 0:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # The command's own core is the one to keep.
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-code])
        os.kill(os.getpid(), -code)
    os._exit(code if code >= 0 else 128 - code)  # A container's first process cannot signal itself.
