"""Reading flags as people type them."""

import re
from typing import Annotated

import typer

_UNITS = {"": 1.0, "ms": 0.001, "s": 1.0, "sec": 1.0, "m": 60.0, "min": 60.0, "h": 3600.0}

Socket = Annotated[str, typer.Option("--socket", metavar="PATH", help="The service's Unix socket.")]


def read_seconds(name: str, text: str) -> float | None:
    """``10``, ``500ms``, ``5 min`` or ``1h``. ``none`` is no limit."""
    typed = text.strip().lower()
    if typed in ("none", "inf"):
        return None
    found = re.fullmatch(r"((?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*([a-z]*)", typed)
    if not found or found[2] not in _UNITS:
        raise ValueError(f"{name} must be a time such as 10, 500ms, 5m or 1h, or none, not {text!r:.80}.")
    return float(found[1]) * _UNITS[found[2]]
