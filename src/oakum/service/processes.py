"""Starting the service's processes, tying their lives together, and saying how one ended."""

import contextlib
import mmap
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from oakum.core import memfd
from oakum.core.environment import skip_check
from oakum.service.transport.channel import File

_PR_SET_PDEATHSIG = 1
_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36

# The user's script is never run again, so it needs no `if __name__ == "__main__"`.
_BOOTSTRAP = "import sys; sys.path[:] = sys.argv[1:]; from {} import main; main({})"

role: str | None = None
"""Which of a service's own processes this is, if any."""


def launch(
    module: str,
    files: Sequence[File],
    path: Sequence[str],
    environment: Mapping[str, str] | None = None,
    **options: Any,
) -> "subprocess.Popen[bytes]":
    """Runs ``module.main(parent's pid, *descriptors)``, in a session that the terminal's signals miss."""
    descriptors = [file.fd for file in files]
    arguments = ", ".join(map(str, (os.getpid(), *descriptors)))
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    return subprocess.Popen(
        [sys.executable, *flags, "-c", _BOOTSTRAP.format(module, arguments), *path],
        stdin=subprocess.DEVNULL,
        stdout=_inherited(1),
        stderr=_inherited(2),
        pass_fds=descriptors,
        env=environment,
        start_new_session=True,
        **options,
    )


def reserve_standard_descriptors() -> None:
    """A program may start with some closed. A socket in their place would get what native code prints."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)


def _inherited(descriptor: int) -> int | None:
    """One that is not inheritable is some other file, which only happens to have that number."""
    with contextlib.suppress(OSError):
        if os.get_inheritable(descriptor):
            return None
    return subprocess.DEVNULL


def seal(value: object) -> File:
    """A file from which any number of processes can read ``value``."""
    sealed = File(memfd.create("oakum-settings"))
    with open(sealed.fd, "wb", closefd=False) as file:
        pickle.dump(value, file, pickle.HIGHEST_PROTOCOL)
    return sealed


def read_sealed(file: File) -> Any:
    with mmap.mmap(file.fd, 0, prot=mmap.PROT_READ) as pickled:
        return pickle.loads(pickled)


def take_role(name: str) -> None:
    """Names this process for ``ps`` and ``top``, and leaves it to the owner to act on signals to stop."""
    global role
    role = name
    skip_check()
    # Until it has freed so large a block, glibc gives back and faults in again the memory of every batch.
    bytes(2 << 20)
    _prctl(_PR_SET_NAME, name.encode())
    # A handler, because the programs that a worker starts would inherit SIG_IGN.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _ignore)
        signal.siginterrupt(number, False)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def let_forks_be_terminated() -> None:
    """In a worker. ``multiprocessing`` ends its children with SIGTERM."""
    masks: dict[int, set[Any]] = {}

    def block() -> None:  # Or one that is sent just after the fork would be lost.
        masks[threading.get_ident()] = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, masks.pop(threading.get_ident()))

    def restore() -> None:
        if signal.getsignal(signal.SIGTERM) is _ignore:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        unblock()

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=restore)


def activity(pid: int) -> object:
    """A value that stays the same while the process sleeps or is stopped. None while it works."""
    with open(f"/proc/{pid}/stat", "rb") as file:
        fields = file.read().rpartition(b")")[2].split()
    return None if fields[0] in (b"R", b"D") else fields[11:15]


def own_memory(pid: int) -> int:
    """Its resident bytes, less those of files and of shared memory. 0 if it has gone."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/statm", "rb", buffering=0) as file:
        _, resident, shared, *_ = map(int, file.read(256).split())
        return (resident - shared) * mmap.PAGESIZE
    return 0


def _ignore(*_: object) -> None:
    pass


def die_with(parent: int) -> None:
    """Only for children of the supervisor: the signal follows the parent *thread*, and it has just one."""
    _prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    if os.getppid() != parent:
        os._exit(1)


def adopt_orphans() -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def kill_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def describe_exit(code: int) -> str:
    """A clause for ``Popen.returncode``."""
    if code >= 0:
        return f"exited with status {code}"
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    meaning = (
        "from another process, or from the kernel when host memory ran out"
        if -code == signal.SIGKILL
        else str(signal.strsignal(-code)).lower()
    )
    return f"was killed by {name} ({meaning})"


def _prctl(option: int, value: int | bytes) -> None:
    import ctypes

    argument = value if isinstance(value, bytes) else ctypes.c_ulong(value)
    if ctypes.CDLL(None, use_errno=True).prctl(option, argument, 0, 0, 0) != 0:
        raise OSError(ctypes.get_errno(), f"prctl({option}) failed")
