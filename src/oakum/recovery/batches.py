"""Finds the batch among a call's arguments, and cuts pieces from it."""

import dataclasses
import inspect
import itertools
import math
import sys
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Set
from typing import Any

from oakum.devices.containers import parts, rebuild
from oakum.devices.device import Device
from oakum.frameworks import adapter_for
from oakum.recovery.sizing import Fit, fit_key

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Items(list[Any]):
    """A batch that knows its ``Batch.width``."""

    width = 0


class Splitter:
    """Knows where a function's batch parameters are."""

    def __init__(self, function: Callable[..., Any], name: str, split: tuple[str, ...]) -> None:
        parameters = inspect.signature(function).parameters
        for wanted in split:
            if wanted not in parameters:
                raise ValueError(
                    f"split names {wanted!r}, which is not a parameter of {name}. "
                    f"Its parameters are: {', '.join(parameters) or 'none'}."
                )
        self._name = name
        self._named = {
            key for key, parameter in parameters.items() if parameter.kind != parameter.VAR_KEYWORD
        }
        self._wanted = [(key, at, parameters[key].kind) for at, key in enumerate(parameters) if key in split]

        # For ``goes_whole``: where to look, unless ``*`` or ``**`` gathers them, and the types met so far.
        self._direct = [
            (key, sys.maxsize if kind is inspect.Parameter.KEYWORD_ONLY else at)
            for key, at, kind in self._wanted
            if kind not in (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
        ]
        if len(self._direct) < len(self._wanted):
            self._direct.clear()
        self._array_types: set[type] = set()
        self._mapping_types: set[type] = set()

    def goes_whole(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], fits: dict[Hashable, Fit], device: Device
    ) -> bool:
        """Whether a glance shows a sound batch, no longer than what has fitted. If not, ask ``find``."""
        length, width = None, 0
        for name, position in self._direct:
            value: Any = args[position] if position < len(args) else kwargs.get(name)
            for column in value.values() if type(value) in self._mapping_types else (value,):
                kind = type(column)
                if kind is list or kind is tuple:
                    rows = len(column)
                elif kind in self._array_types and (shape := column.shape):
                    rows = shape[0]
                    if fits:
                        width += math.prod(shape[1:])
                elif column is None:
                    continue
                else:
                    return False
                if length is not None and rows != length:
                    return False
                length = rows
        if length is None:
            return False
        return not fits or (fit := fits.get(fit_key(device, width))) is None or length <= fit.size

    def find(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Batch | None":
        """None if the call leaves all of them out."""
        batch = Batch(args, kwargs)
        lengths: dict[str, int] = {}
        for label, key, gathered in self._places(args, kwargs):
            value = args[key] if isinstance(key, int) else kwargs[key]
            found = len(lengths)
            batch.width += self._measure(value, label, lengths)
            if len(lengths) > found:
                batch.keys.append(key)
            elif not (value is None or gathered or is_record(value)):
                raise self._no_batch(label, value)
        if len(lengths) > 1 and len(set(lengths.values())) > 1:
            listed = ", ".join(f"{label} has {length}" for label, length in lengths.items())
            raise ValueError(
                f"The batch arguments of {self._name} must be of equal length to be split, but {listed}."
            )
        if not lengths:
            return None
        batch.length = next(iter(lengths.values()))
        return batch

    def _places(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[tuple[str, int | str, bool]]:
        """A label, a position or keyword, and whether ``*`` or ``**`` gathered it."""
        for name, position, kind in self._wanted:
            if kind is inspect.Parameter.VAR_KEYWORD:
                yield from ((key, key, True) for key in kwargs if key not in self._named)
            elif kind is inspect.Parameter.VAR_POSITIONAL:
                yield from ((f"{name}[{at - position}]", at, True) for at in range(position, len(args)))
            elif kind is not inspect.Parameter.KEYWORD_ONLY and position < len(args):
                yield name, position, False
            elif name in kwargs:
                yield name, name, False

    def _measure(self, value: Any, label: str, lengths: dict[str, int]) -> int:
        """Notes the length of each column, and returns the array elements in one item."""
        if type(value) is list or type(value) is Items:
            lengths[label] = len(value)
            return value.width if type(value) is Items else 0
        if adapter_for(value) and (shape := value.shape):
            self._array_types.add(type(value))
            lengths[label] = shape[0]
            return math.prod(shape[1:])
        if is_record(value):
            if isinstance(value, Mapping):
                self._mapping_types.add(type(value))
            children = (parts(value) or {}).items()
            return sum(self._measure(child, f"{label}[{key!r}]", lengths) for key, child in children)
        if isinstance(value, Iterator):
            raise self._no_batch(label, value)
        if _is_column(value):
            lengths[label] = len(value)
        return 0

    def _no_batch(self, label: str, value: object) -> TypeError:
        return TypeError(
            f"{self._name} splits {label}, which must be a list, an array or a mapping of them, "
            f"not this {type(value).__name__}."
        )


class Batch:
    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._args, self._kwargs = args, kwargs
        self.keys: list[int | str] = []
        self.length = 0
        self.width = 0
        """Array elements in one item. Batches of long items and of short ones fit in different numbers."""

    def piece(self, start: int, stop: int) -> Arguments:
        args, kwargs = list(self._args), dict(self._kwargs)
        for key in self.keys:
            holder: Any = args if isinstance(key, int) else kwargs
            holder[key] = _cut(holder[key], start, stop)
        return tuple(args), kwargs


def is_record(value: object) -> bool:
    """Whether it holds named columns, rather than items."""
    return (
        isinstance(value, Mapping)
        or (isinstance(value, tuple) and (hasattr(value, "_fields") or hasattr(value, "n_fields")))
        or (dataclasses.is_dataclass(value) and not isinstance(value, type))
    )


def _is_column(value: Any) -> bool:
    """Anything else in a record, such as a number or a text, goes whole to every piece."""
    kind = type(value)
    sliceable = hasattr(kind, "__len__") and hasattr(kind, "__getitem__")
    return (
        sliceable and not isinstance(value, str | bytes | bytearray | Set) and getattr(value, "ndim", 1) > 0
    )


def _cut(value: Any, start: int, stop: int) -> Any:
    if is_record(value):
        piece = rebuild(value, {key: _cut(child, start, stop) for key, child in (parts(value) or {}).items()})
        # A tokenizer's batch keeps each item's offsets beside its columns.
        if isinstance(encodings := getattr(value, "_encodings", None), list):
            piece._encodings = encodings[start:stop]
        return piece
    if isinstance(value, deque):
        return deque(itertools.islice(value, start, stop), value.maxlen)
    return value[start:stop] if _is_column(value) else value
