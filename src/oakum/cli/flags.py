"""Reading flags as people type them."""

from typing import Annotated

import typer

from oakum import _native

Socket = Annotated[str, typer.Option("--socket", metavar="PATH", help="The service's Unix socket.")]


def read_seconds(name: str, text: str) -> float | None:
    """``10``, ``500ms``, ``5 minutes`` or ``1h30m``. ``none`` is no limit."""
    return None if text.strip().lower() in ("none", "inf") else _native.parse_seconds(name, text)


def read_level(text: str) -> int:
    import logging

    if (level := logging.getLevelNamesMapping().get(text.strip().upper())) is None:
        raise ValueError(f"log_level must be debug, info, warning, error or critical, not {text!r:.80}.")
    return level
