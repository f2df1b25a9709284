"""A service's socket in the file system."""

import contextlib
import fcntl
import os
import re
import socket
import stat
from collections.abc import Iterator

from oakum.core.errors import InUse
from oakum.core.locks import lock_within

_LONGEST_PATH = 107
_LOCK_SECONDS = 3.0


def read_path(value: object) -> str:
    """Absolute, so that a later change of folder does not move it. ``unix:`` may come first."""
    text = os.fsdecode(value).strip() if isinstance(value, str | bytes | os.PathLike) else ""
    if text.lower().startswith("unix:"):
        text = text[len("unix:") :].removeprefix("//")
    if not text or "\0" in text or "://" in text or re.fullmatch(r"[^/]*:\d+", text):
        raise ValueError(
            f"socket must be the path of a Unix socket, such as /run/model.sock, not {value!r:.80}. "
            "Requests are pickles, so they never go over a network. For that, use `oakum serve --http`."
        )
    path = os.path.abspath(os.path.expanduser(text))
    if (length := len(os.fsencode(path))) > _LONGEST_PATH:
        raise ValueError(f"A socket's path can have at most {_LONGEST_PATH} bytes, and {path} has {length}.")
    return path


class Listener:
    """Takes the path, in place of a stale socket. Make it before any thread: it sets the umask briefly."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.socket = socket.socket(socket.AF_UNIX)
        try:
            with _locked_folder(path):
                _remove_stale(path)
                umask = os.umask(0o177)
                try:
                    self.socket.bind(path)
                finally:
                    os.umask(umask)
                self.socket.listen(socket.SOMAXCONN)
                self._identity: os.stat_result | None = os.lstat(path)
        except BaseException:
            self.socket.close()
            raise

    def close(self) -> None:
        """Removes the file first, while the socket is live and so no successor can have replaced it."""
        identity, self._identity = self._identity, None
        with contextlib.suppress(FileNotFoundError):
            if identity is not None and os.path.samestat(identity, os.lstat(self.path)):
                os.unlink(self.path)
        self.socket.close()


@contextlib.contextmanager
def _locked_folder(path: str) -> Iterator[None]:
    """Two servers that start together must not each find the other's socket stale."""
    folder = os.open(os.path.dirname(path), os.O_RDONLY | os.O_DIRECTORY)
    try:
        if not lock_within(_LOCK_SECONDS, fcntl.flock, folder):
            raise InUse(
                f"Another program holds a lock on {os.path.dirname(path)}, as flock(1) does. "
                "Put the socket in another folder."
            )
        yield
    finally:
        os.close(folder)


def _remove_stale(path: str) -> None:
    try:
        found = os.lstat(path)
    except FileNotFoundError:
        return
    if not stat.S_ISSOCK(found.st_mode):
        raise InUse(f"{path} exists and is not a socket, so it was left alone. Choose another path.")
    if found.st_uid != os.geteuid():
        raise InUse(f"{path} belongs to user {found.st_uid}, so it was left alone. Choose another path.")
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as probe:
        try:
            probe.connect(path)
        except (ConnectionRefusedError, FileNotFoundError):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
            return
        except BlockingIOError:  # It is listening, and its backlog is full.
            pass
    raise InUse(f"Something is already serving at {path}. Stop it, or choose another path.")
