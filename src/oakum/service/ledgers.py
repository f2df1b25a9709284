"""Each worker counts its GPU memory in a file of its own, which its caller can read from outside.

That costs the worker nothing, and works while it is busy or hung.
"""

import contextlib
import logging
import os

from oakum import _native
from oakum.core import memfd
from oakum.core.errors import Unavailable
from oakum.devices import machine

Row = tuple[str, str, bool, int, int]

SHARED_WEIGHTS = "Shared weights"

_NAME = "oakum-ledger"


def open_own() -> None:
    """In a worker, before it allocates. The descriptor stays open for good."""
    try:
        _native.keep_ledger_in(f"/proc/self/fd/{memfd.create(_NAME)}")
    except Unavailable as error:  # It then counts in private, which is no reason not to serve.
        logging.getLogger("oakum").warning("This worker's memory will not show in a timeline. %s", error)


def of_innermost_run() -> str | None:
    """The ledger of the ``oakum run`` that this process is inside."""
    return os.environ.get("OAKUM_RUNS", "").rpartition(":")[2].partition("=")[2] or None


def count_weights(device: str, size: int) -> None:
    """In the supervisor. Shared weights are no worker's, and must count towards the limit of a run."""
    if device != "cpu" and of_innermost_run():
        cards = machine.describe().cards
        if (index := _native.parse_device(device)) < len(cards):
            _native.count_in_runs(cards[index].uuid, SHARED_WEIGHTS, size)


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
    """The rows, as ``_native.read_ledger`` gives them. Only a run's have shared weights."""
    try:
        return [] if path is None else _native.read_ledger(path)
    except Unavailable:  # The worker has just gone.
        return []
