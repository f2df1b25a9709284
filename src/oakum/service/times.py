"""Times that users give."""

import math
import numbers

_FOREVER = 1e9


def seconds(name: str, value: object, *, may_be_zero: bool = False) -> float | None:
    """None, and infinity, are no limit."""
    if value is None:
        return None
    number = float(value) if isinstance(value, numbers.Real) and not isinstance(value, bool) else math.nan
    if not (number > 0 or (may_be_zero and number == 0)):
        least = "0 or more" if may_be_zero else "above 0"
        raise ValueError(f"{name} must be a number of seconds, {least}, or None for no limit, not {value!r}.")
    return number if number < _FOREVER else None
