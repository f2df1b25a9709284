"""Reads memory settings before anything is changed, for ``install`` and ``oakum run``."""

import contextlib
import math
import numbers
import os
from collections.abc import Mapping

from oakum import _native
from oakum.core.sizes import parse_size
from oakum.memory.settings import configure

# The core checks a device's settings as it takes them, and no pool will ever read this one's.
_NO_SUCH_DEVICE = 1 << 20
_ANY_TOTAL = 1 << 40


def check(settings: Mapping[str, object]) -> None:
    """Raises ``ValueError`` for a bad setting, or a bad ``OAKUM_*`` variable."""
    configure(_NO_SUCH_DEVICE, settings)
    configure(_NO_SUCH_DEVICE, dict.fromkeys(settings))


def spills(settings: Mapping[str, object]) -> bool:
    """Whether these settings, or else ``OAKUM_SPILL``, let any memory go to the host."""
    size = settings.get("spill")
    if size is None:
        size = os.environ.get("OAKUM_SPILL", "").strip() or 0
    return parse_size("spill", size, _ANY_TOTAL) > 0


def names_a_pool(settings: Mapping[str, object]) -> bool:
    return settings.get("pool") is not None or bool(os.environ.get("OAKUM_POOL", "").strip())


def limits(settings: Mapping[str, object]) -> bool:
    """Whether these settings themselves set a limit."""
    return str(settings.get("limit")).strip().lower() not in ("none", "unlimited")


def read_idle(value: object) -> float | str | None:
    """Seconds, or ``"needed"``, or None. Text may have units."""
    if isinstance(value, str):
        word = value.strip().lower()
        if word in ("needed", "none", "inf"):
            return word if word == "needed" else None
        with contextlib.suppress(ValueError):
            value = _native.parse_seconds("idle", value)
    if value is not None and (
        isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) > 0
    ):
        raise ValueError(f'idle must be a time above 0, such as 300 or "5m", or "needed", not {value!r:.80}.')
    return None if value is None or value == math.inf else float(value)


def idle_seconds(value: object) -> float | None:
    """Infinity stands for ``"needed"``."""
    idle = read_idle(value)
    return math.inf if isinstance(idle, str) else idle
