"""Which requests may share a batch, and the lists that their arguments make."""

import functools
import inspect
import math
import numbers
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from oakum.core.notes import add_note
from oakum.recovery.batches import Arguments
from oakum.service.protocol import MOST_AT_ONCE


@dataclass(frozen=True, slots=True)
class Batching:
    """What ``batched`` was given."""

    max_size: int
    max_wait: float
    key: Callable[..., Any] | None
    size: Callable[..., Any] | None


@dataclass(slots=True)
class Traits:
    parameters: Hashable
    key: Any
    size: float


class _HasTraits(Protocol):
    traits: Traits
    priority: int


T = TypeVar("T", bound=_HasTraits)


class Merger:
    """For one function, whose ``signature`` is None if it has none."""

    def __init__(self, name: str, signature: inspect.Signature | None, batching: Batching) -> None:
        self.name, self.batching, self._signature = name, batching, signature
        self.has_callbacks = batching.key is not None or batching.size is not None
        self._find_positional = functools.lru_cache(256)(self._bind)
        self._plain: dict[int, Traits] = {}
        """By the number of arguments, where nothing else tells requests apart."""
        self._takes = functools.lru_cache(256)(self._can_take)

    def examine(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Traits:
        """It raises for a request that fits no batch."""
        if not kwargs and (known := self._plain.get(len(args))):
            return known
        batching, sent = self.batching, (args, kwargs)
        args, kwargs = self._by_position(args, kwargs)
        parameters = (len(args), frozenset(kwargs)) if kwargs else len(args)
        if not self.has_callbacks:
            traits = Traits(parameters, None, 1)
            return traits if kwargs else self._plain.setdefault(len(args), traits)
        key, size = None, 1
        if batching.key is not None:
            key = self._ask("key", batching.key, sent, (args, kwargs))
            self._ask("key", _compare, ((key,), {}), ((key,), {}))
        if batching.size is not None:
            size = self._ask("size", batching.size, sent, (args, kwargs))
            if not (isinstance(size, numbers.Real) and 0 <= float(size) < math.inf):
                raise ValueError(
                    f"The size of a request to {self.name} must be a number, 0 or more, not {size!r:.80}."
                )
        return Traits(parameters, key, max(size, 1))

    def choose(self, requests: list[T]) -> tuple[list[T], list[T], bool]:
        """The batch of the first request, the requests that could never join it, and whether it is full."""
        first, max_size = requests[0].traits, self.batching.max_size
        alike = requests[:1]
        others: list[T] = []
        for request in requests[1:]:
            traits = request.traits
            is_alike = traits.parameters == first.parameters and (
                traits.key is first.key or _is_equal(traits.key, first.key)
            )
            (alike if is_alike else others).append(request)
        if self.batching.size is None:
            return alike[: min(max_size, MOST_AT_ONCE)], others, len(alike) >= min(max_size, MOST_AT_ONCE)
        # Within a priority those nearest in size come first, since they pad each other least.
        chosen, largest = set[int](), first.size
        for at in sorted(
            range(len(alike)),
            key=lambda at: (-alike[at].priority, abs(math.log(alike[at].traits.size / first.size))),
        ):
            size = max(largest, alike[at].traits.size)
            if not chosen or ((len(chosen) + 1) * size <= max_size and len(chosen) < MOST_AT_ONCE):
                chosen.add(at)
                largest = size
        is_full = len(chosen) < len(alike) or (len(chosen) + 1) * largest > max_size
        return [alike[at] for at in sorted(chosen)], others, is_full

    def merge(self, calls: Sequence[Arguments]) -> Arguments:
        """Each argument as a list. The calls must fill the same parameters."""
        calls = [self._by_position(*call) if call[1] else call for call in calls]
        args = tuple(map(list, zip(*(args for args, _ in calls), strict=True)))
        return args, {name: [kwargs[name] for _, kwargs in calls] for name in calls[0][1]}

    def _by_position(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        """So that ``f(1)`` and ``f(x=1)`` are the same call."""
        if not (names := self._find_positional(len(args), *kwargs)):
            return args, kwargs
        rest = {name: value for name, value in kwargs.items() if name not in names}
        return (*args, *map(kwargs.get, names)), rest

    def _bind(self, count: int, *names: str) -> tuple[str, ...]:
        """The keywords that could have been given by position, in order."""
        if not (count or names):
            raise TypeError(f"{self.name} is batched, so a call needs an argument to make a list of.")
        if self._signature is None:
            return ()
        try:
            return self._signature.bind(*range(count), **{name: name for name in names}).args[count:]
        except TypeError as error:
            raise TypeError(f"{self.name}() cannot take these arguments: {error}.") from None

    def _ask(self, option: str, function: Callable[..., Any], sent: Arguments, by_position: Arguments) -> Any:
        """Its parameters need not be named as the function's are: ``size=len`` suits any call."""
        args, kwargs = sent
        if len(by_position[0]) > len(args) and not self._takes(option, len(args), *kwargs):
            args, kwargs = by_position
        try:
            return function(*args, **kwargs)
        except Exception as error:
            add_note(error, f"The {option} of {self.name} raised this for this request, which was not run.")
            raise

    def _can_take(self, option: str, count: int, *names: str) -> bool:
        try:
            inspect.signature(getattr(self.batching, option)).bind(*range(count), **dict.fromkeys(names))
        except (TypeError, ValueError):
            return False
        return True


def _compare(key: Any) -> None:
    """An array, for one, cannot say whether it is equal."""
    bool(key == key)


def _is_equal(one: Any, other: Any) -> bool:
    try:
        return bool(one == other)
    except Exception:
        return False
