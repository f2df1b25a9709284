"""Reading flags as people type them."""

import re
from typing import Annotated

import typer

_SPELLINGS = {
    0.001: "ms msec millisecond milliseconds",
    1.0: "s sec secs second seconds",
    60.0: "m min mins minute minutes",
    3600.0: "h hr hrs hour hours",
    86400.0: "d day days",
}
_UNITS = {word: seconds for seconds, words in _SPELLINGS.items() for word in words.split()}
_NUMBER = r"(?>(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)"
_PART = rf"({_NUMBER})\s*+([a-z]++)\s*+"

Socket = Annotated[str, typer.Option("--socket", metavar="PATH", help="The service's Unix socket.")]


def read_seconds(name: str, text: str) -> float | None:
    """``10``, ``500ms``, ``5 minutes`` or ``1h30m``. ``none`` is no limit."""
    typed = text.strip().lower()
    if typed in ("none", "inf"):
        return None
    if re.fullmatch(_NUMBER, typed):
        return float(typed)
    parts = re.findall(_PART, typed) if re.fullmatch(f"(?:{_PART})+", typed) else []
    if not parts or any(unit not in _UNITS for _, unit in parts):
        raise ValueError(f"{name} must be a time such as 10, 500ms, 5m or 1h30m, or none, not {text!r:.80}.")
    return sum(float(number) * _UNITS[unit] for number, unit in parts)


def read_level(text: str) -> int:
    import logging

    if (level := logging.getLevelNamesMapping().get(text.strip().upper())) is None:
        raise ValueError(f"log_level must be debug, info, warning, error or critical, not {text!r:.80}.")
    return level
