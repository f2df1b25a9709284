"""Whole numbers that users give."""

import operator
import sys
from typing import SupportsIndex


def whole_number(name: str, value: object, least: int = 1, most: int = sys.maxsize) -> int:
    """NumPy's integers pass, and booleans do not. ``name`` is the setting to blame."""
    if isinstance(value, bool) or not isinstance(value, SupportsIndex) or operator.index(value) < least:
        raise ValueError(f"{name} must be a whole number, {least} or more, not {value!r}.")
    if operator.index(value) > most:
        raise ValueError(f"{name} must be at most {most}, not {value!r}.")
    return operator.index(value)
