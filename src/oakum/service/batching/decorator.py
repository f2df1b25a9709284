"""The ``batched`` decorator."""

import contextlib
import functools
import inspect
import types
from collections.abc import Awaitable, Callable
from typing import Any, Generic, ParamSpec, Protocol, TypeVar, overload

from oakum.core.counts import whole_number
from oakum.core.spelling import suggest
from oakum.recovery.decorated import Decorated, decorate
from oakum.recovery.guard import Guarded, take_apart
from oakum.recovery.policy import OPTIONS as GUARD_OPTIONS
from oakum.recovery.policy import Policy
from oakum.recovery.stats import GuardStats
from oakum.service.batching import results
from oakum.service.batching.merging import Batching, Merger
from oakum.service.times import seconds

P = ParamSpec("P")
A = TypeVar("A")
R = TypeVar("R")

_OPTIONS = ("max_size", "max_wait", "key", "size")

#: Each is told the name of a batched function that is being called directly.
lone_call_listeners: list[Callable[[str], None]] = []


class Batched(Decorated, Generic[P, R]):
    """A batched function, or one that is bound. ``function`` takes the lists, and may be guarded."""

    def __init__(self, function: Callable[..., Any], batching: Batching, policy: Policy | None) -> None:
        super().__init__(function)
        body = function if inspect.isroutine(function) else type(function).__call__
        if any(
            kind(each)
            for kind in (inspect.isgeneratorfunction, inspect.isasyncgenfunction)
            for each in (function, body)
        ):
            raise TypeError(
                f"batched cannot run {self.__name__}, which is a generator. Return a list with one entry for "
                "each request. To run several streams at once, use Service(concurrency=N)."
            )
        self.batching, self.policy = batching, policy
        self.function: Any = function if policy is None else Guarded(function, policy)
        self._binding: tuple[Batched[..., Any], object] | None = None

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Runs one request as a batch of one."""
        lists, named = self._as_lists(args, kwargs)
        result = self.function(*lists, **named)
        return self._await_entry(result) if inspect.iscoroutine(result) else self._only_entry(result)  # type: ignore[return-value]

    async def acall(self, /, *args: Any, **kwargs: Any) -> Any:
        """For one that is guarded too: the same, in another thread."""
        args, kwargs = self._as_lists(args, kwargs)
        return await self._await_entry(self._guarded().acall(*args, **kwargs))

    def stats(self) -> GuardStats:
        """For one that is guarded too."""
        return self._guarded().stats()  # type: ignore[no-any-return]

    def with_policy(self, policy: Policy) -> "Batched[P, R]":
        return Batched(self.__wrapped__, self.batching, policy)

    def __get__(self, instance: object, owner: type | None = None) -> "Batched[..., Any]":
        if instance is None or self._binding is not None:
            return self
        bound: Batched[..., Any] = Batched(types.MethodType(self.__wrapped__, instance), self.batching, None)
        bound.policy, bound._binding = self.policy, (self, instance)
        if self.policy is not None:
            bound.function = self.function.__get__(instance)
        return bound

    def __reduce__(self) -> tuple[Any, ...]:
        return super().__reduce__() if self._binding is None else (Batched.__get__, self._binding)

    def __repr__(self) -> str:
        return f"<batched {self.__qualname__}>"

    def _options(self) -> tuple[Any, ...]:
        return self.batching, self.policy

    def _guarded(self) -> Any:
        if self.policy is None:
            raise TypeError(f"{self.__name__} has no guard. Add @oakum.guard, or call it through a Service.")
        return self.function

    def _as_lists(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        for listener in lone_call_listeners:
            listener(self.__name__)
        merger = Merger(self.__name__, None, self.batching)
        if kwargs and merger.has_callbacks:
            with contextlib.suppress(ValueError):  # A native function may have no signature.
                merger = Merger(self.__name__, inspect.signature(self.__wrapped__), self.batching)
        merger.examine(args, kwargs)  # So that a request which a service would refuse is refused here too.
        return merger.merge([(args, kwargs)])

    def _only_entry(self, result: object) -> Any:
        if isinstance(entry := results.cut(self.__name__, result, 1)[0], BaseException):
            raise entry
        return entry

    async def _await_entry(self, result: Awaitable[object]) -> Any:
        return self._only_entry(await result)


class _Decorator(Protocol):
    """A type checker can follow a function of one list. Any other takes anything."""

    @overload
    def __call__(self, function: Callable[[list[A]], list[R]], /) -> Batched[[A], R]: ...
    @overload
    def __call__(self, function: Callable[[list[A]], object], /) -> Batched[[A], Any]: ...
    @overload
    def __call__(self, function: Callable[..., Any], /) -> Batched[..., Any]: ...


@overload
def batched(function: Callable[[list[A]], list[R]], /, **options: Any) -> Batched[[A], R]: ...
@overload
def batched(function: Callable[[list[A]], object], /, **options: Any) -> Batched[[A], Any]: ...
@overload
def batched(function: Callable[..., Any], /, **options: Any) -> Batched[..., Any]: ...
@overload
def batched(
    *,
    max_size: int = 32,
    max_wait: float = 0,
    key: Callable[..., Any] | None = None,
    size: Callable[..., Any] | None = None,
) -> _Decorator: ...
def batched(
    function: Any = None,
    /,
    *,
    max_size: int = 32,
    max_wait: float = 0,
    key: Callable[..., Any] | None = None,
    size: Callable[..., Any] | None = None,
    **unknown: object,
) -> Any:
    """Has a ``Service`` run many callers' requests in one call, in which only a guilty request fails::

        def load(device):
            model = oakum.shared_weights(lambda: SentenceTransformer(NAME, device=str(device)))

            @oakum.batched(max_size=64)
            def embed(texts):
                return model.encode(texts)

            return embed

    Callers send single items. Each argument arrives as a list with one entry for each request. Return a
    list with one entry for each, an array with one row for each, or a dict of those. An entry that is an
    exception fails its request alone. A batch that raises is halved, and the requests of one that kills
    its worker run again alone. Outside a service, a call is a batch of one.

    ``max_size``: the most for the number of requests, times the largest ``size`` among them.
    ``max_wait``: seconds for which a request may wait for its batch to fill.
    ``key``: a function of one request's arguments. Only requests with equal keys share a batch.
    ``size``: the same, giving a number such as its tokens. By default 1.
    """
    for name in unknown:
        advice = suggest(name, _OPTIONS, f"Its options are {', '.join(_OPTIONS)}.")
        advice = "It is an option of guard, which can be added too." if name in GUARD_OPTIONS else advice
        raise ValueError(f"batched has no option {name!r}. {advice}")
    for name, given in (("key", key), ("size", size)):
        if not (given is None or callable(given)):
            raise ValueError(f"{name} must be a function of one request's arguments, not {given!r:.80}.")
    if (wait := seconds("max_wait", max_wait or 0, may_be_zero=True)) is None:
        raise ValueError("max_wait must be finite, or a lone request would wait for ever.")
    batching = Batching(whole_number("max_size", max_size), wait, key, size)

    def wrap(function: Any) -> Batched[..., Any]:
        if not callable(function):
            raise TypeError(
                f"batched decorates a function, not {function!r:.80}. Its options are keywords: "
                "batched(max_size=64)."
            )
        if isinstance(function, Batched):
            raise TypeError(f"{function.__name__} is batched already.")
        plain, policy = take_apart(function)
        return Batched(plain, batching, policy)

    return functools.partial(decorate, wrap=wrap) if function is None else decorate(function, wrap)
