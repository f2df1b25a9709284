"""Cuts a batch's result into one entry for each request."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from oakum.frameworks import adapter_for

_WAY_OUT = (
    "Return a list with one entry for each request, an array with one row for each, or a dict of those."
)


class _Misfit(Exception):
    """Its argument is the error for the callers."""


def cut(
    name: str, result: object, count: int, rows_of: Callable[[Any], Sequence[Any]] = list
) -> Sequence[Any]:
    """An entry that is an exception is its request's error. A result that does not fit is everyone's."""
    try:
        return _cut(result, count, rows_of, name, "")
    except _Misfit as misfit:
        return [misfit.args[0]] * count


def _cut(
    value: Any, count: int, rows_of: Callable[[Any], Sequence[Any]], name: str, place: str
) -> Sequence[Any]:
    def refuse(kind: type[Exception], what: str, why: str = "") -> _Misfit:
        requests = f"{count} request{'s' * (count != 1)}"
        return _Misfit(kind(f"{name} returned {what}{place} for a batch of {requests}{why}. {_WAY_OUT}"))

    if isinstance(value, list):
        if len(value) != count:
            raise refuse(ValueError, f"a list of {len(value)}")
        return value
    if adapter_for(value):
        if tuple(value.shape[:1]) != (count,):
            raise refuse(ValueError, f"an array of shape {tuple(value.shape)}")
        return rows_of(value)
    if isinstance(value, Mapping) and value:
        columns = [_cut(each, count, rows_of, name, f" under {key!r}{place}") for key, each in value.items()]
        return [_entry(value, row) for row in zip(*columns, strict=True)]
    if isinstance(value, tuple):
        raise refuse(TypeError, "a tuple", ", which could be rows or columns")
    raise refuse(
        TypeError, "an empty mapping" if isinstance(value, Mapping) else f"one {type(value).__name__}"
    )


def _entry(columns: Mapping[Any, Any], row: tuple[Any, ...]) -> Any:
    for value in row:
        if isinstance(value, BaseException):
            return value
    return dict(zip(columns, row, strict=True))
