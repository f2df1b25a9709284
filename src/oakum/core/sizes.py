"""Sizes as people type and read them. The grammar is the native core's, so C programs share it."""

import operator
from typing import SupportsIndex

from oakum import _native


def size_text(name: str, value: object) -> str:
    """``value`` in the form that the core parses. ``name`` is the setting to blame."""
    if isinstance(value, str):
        return value
    if isinstance(value, SupportsIndex) and not isinstance(value, bool):
        return str(operator.index(value))
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    raise ValueError(
        f'{name} must be a whole number of bytes, or text such as "4GiB" or "80%", not {value!r}.'
    )


def parse_size(name: str, value: object, total: int | None = None) -> int:
    """Bytes for ``4096``, ``"4 gb"`` or ``"1.5G"``, and for ``"80%"`` where ``total`` is given."""
    return _native.parse_size(name, size_text(name, value), total)


def format_size(size: int) -> str:
    """``3.1 GiB``, ``512 B``."""
    return _native.format_size(size)
