"""Each worker counts its GPU memory in a file of its own, which its caller can read from outside.

That costs the worker nothing, and works while it is busy or hung.
"""

import contextlib
import logging
import os

from oakum import _native
from oakum.core import memfd
from oakum.core.errors import Unavailable

Row = tuple[str, str, bool, int, int]

_NAME = "oakum-ledger"
_VARIABLE = "OAKUM_LEDGER"


def open_own() -> None:
    """In a worker, before it allocates. Under ``oakum run`` it keeps to that command's ledger."""
    if _VARIABLE in os.environ:
        return
    # The descriptor stays open for good. The variable does not, so programs that the worker starts stay out.
    path = os.environ[_VARIABLE] = f"/proc/self/fd/{memfd.create(_NAME)}"
    try:
        _native.read_ledger(path)  # This makes it the process's.
    except Unavailable as error:  # It then counts in private, which is no reason not to serve.
        logging.getLogger("oakum").warning("This worker's memory will not show in a timeline. %s", error)
    finally:
        del os.environ[_VARIABLE]


def find(pid: int) -> str | None:
    """The path of a worker's ledger. None if the worker has gone, or has no ledger of its own."""
    folder = f"/proc/{pid}/fd"
    with contextlib.suppress(OSError):
        for number in os.listdir(folder):
            with contextlib.suppress(OSError):  # That one has just been closed.
                if os.readlink(f"{folder}/{number}").removeprefix("/").startswith(f"memfd:{_NAME}"):
                    return f"{folder}/{number}"
    return None


def read(path: str | None) -> list[Row]:
    """The rows, as ``_native.read_ledger`` gives them. Shared weights are not among them."""
    try:
        return [] if path is None else _native.read_ledger(path)
    except Unavailable:  # The worker has just gone.
        return []
