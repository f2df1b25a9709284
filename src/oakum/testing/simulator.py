"""Controls of the simulated driver, for a process started by ``python -m oakum.testing``.

Work on the simulator runs inside the call that queues it, unless ``hold`` keeps it back. Each function acts
on the calling process, and raises ``Unavailable`` on a real driver. A misspelt name aborts the process.
"""

import ctypes
import functools
import operator
from dataclasses import dataclass
from typing import Self

from oakum.core.errors import Unavailable

__all__ = [
    "Gate",
    "calls",
    "clear_failures",
    "fail",
    "hold",
    "kill_context",
    "live",
    "release_all",
    "waiters",
]

OUT_OF_MEMORY = 2
ILLEGAL_ADDRESS = 700


@functools.cache
def _controls() -> ctypes.CDLL:
    name, number, count = ctypes.c_char_p, ctypes.c_int, ctypes.c_uint64
    signatures = {
        "hold": (count, [ctypes.c_void_p]),
        "hold_until_awaited": (count, [ctypes.c_void_p]),
        "release": (None, [count]),
        "waiters": (number, []),
        "fail": (None, [name, count, number]),
        "clear_failures": (number, []),
        "calls": (count, [name]),
        "live": (count, [name, number]),
        "kill_context": (None, [number, number]),
    }
    try:
        library = ctypes.CDLL("libcuda.so.1")
        for control, signature in signatures.items():
            function = getattr(library, f"oakum_sim_{control}")
            function.restype, function.argtypes = signature
    except (OSError, AttributeError):
        raise Unavailable(
            "This process is not on the simulated driver. Start it with: python -m oakum.testing -- COMMAND"
        ) from None
    return library


def _encode(function: str | None) -> bytes | None:
    return None if function is None else function.encode()


def _positive(name: str, value: int) -> int:
    if not 0 < operator.index(value) < 1 << 31:
        raise ValueError(f"{name} must be from 1 to {(1 << 31) - 1}, not {value!r}.")
    return value


@dataclass(frozen=True)
class Gate:
    """Holds a stream back until ``release()``, or the end of a ``with`` block."""

    number: int

    def release(self) -> None:
        """Lets the work that was held back run."""
        _controls().oakum_sim_release(self.number)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()


def hold(stream: int = 0, *, until_awaited: bool = False) -> Gate:
    """Keeps back all that is queued on ``stream`` from now on. The default streams need a current context.

    With ``until_awaited`` the gate also opens once a thread blocks on that work: a GPU that is always late.
    """
    controls = _controls()
    return Gate((controls.oakum_sim_hold_until_awaited if until_awaited else controls.oakum_sim_hold)(stream))


def release_all() -> None:
    """Opens every gate."""
    _controls().oakum_sim_release(0)


def waiters() -> int:
    """How many threads are blocked in the driver, waiting for work."""
    return int(_controls().oakum_sim_waiters())


def fail(function: str | None = None, *, nth: int = 1, error: int = OUT_OF_MEMORY) -> None:
    """Makes the ``nth`` call from now of ``function``, or of any driver function, return ``error``, once."""
    _controls().oakum_sim_fail(_encode(function), _positive("nth", nth), _positive("error", error))


def clear_failures() -> int:
    """Forgets the failures that have not happened yet, and returns how many there were."""
    return int(_controls().oakum_sim_clear_failures())


def calls(function: str | None = None) -> int:
    """Calls so far of ``function``, such as ``"cuMemCreate"``, or of the whole driver."""
    return int(_controls().oakum_sim_calls(_encode(function)))


def live(kind: str, device: int | None = None) -> int:
    """How many of ``kind``, such as ``"events"`` or ``"bytes"``, this process has on one GPU or on all."""
    return int(_controls().oakum_sim_live(kind.encode(), -1 if device is None else device))


def kill_context(device: int = 0, *, error: int = ILLEGAL_ADDRESS) -> None:
    """Faults that GPU's active context. Nothing repairs it."""
    _controls().oakum_sim_kill_context(device, _positive("error", error))
