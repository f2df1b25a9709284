"""The ``guard`` decorator."""

import dataclasses
import functools
import inspect
import types
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

from oakum.recovery.attempts import Job
from oakum.recovery.batches import Arguments
from oakum.recovery.call import Call
from oakum.recovery.decorated import Decorated, decorate
from oakum.recovery.policy import Policy, read_policy, refuse_unknown
from oakum.recovery.shortcut import call_guarded
from oakum.recovery.slots import Slots, make_private
from oakum.recovery.stats import GuardStats

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")


class Guarded(Decorated, Generic[P, R]):
    """A guarded function."""

    __wrapped__: Callable[P, R]

    def __init__(self, function: Callable[P, R], policy: Policy) -> None:
        super().__init__(function)
        _refuse_unless_plain(function, self.__name__)
        self._job = Job(function, self.__name__, policy)

    if TYPE_CHECKING:

        def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R: ...
    else:
        __call__ = call_guarded

    async def acall(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Runs the call in another thread. Cancelling unqueues it, or stops it between attempts."""
        from oakum.recovery.awaiting import run_awaiting  # asyncio is slow to import.

        return await run_awaiting(Call.of(self._job, args, kwargs))  # type: ignore[no-any-return]

    def stats(self) -> GuardStats:
        """The counts so far. A method's cover all instances."""
        return self._job.tally.snapshot()

    @property
    def policy(self) -> Policy:
        return self._job.policy

    def __repr__(self) -> str:
        return f"<guarded {self.__qualname__}>"

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: "Guarded[Concatenate[Any, Q], R]", instance: object, owner: type | None = None
    ) -> "GuardedMethod[Q, R]": ...
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else GuardedMethod(self, instance)

    def _options(self) -> tuple[Any, ...]:
        return (self.policy,)


class GuardedMethod(Generic[P, R]):
    def __init__(self, function: Guarded[..., R], instance: object) -> None:
        self.__func__, self.__self__, self.__doc__ = function, instance, function.__doc__

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return call_guarded(self.__func__, self.__self__, *args, **kwargs)  # type: ignore[no-any-return]

    async def acall(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return await self.__func__.acall(self.__self__, *args, **kwargs)

    def stats(self) -> GuardStats:
        return self.__func__.stats()

    @property
    def policy(self) -> Policy:
        return self.__func__.policy

    @property
    def __wrapped__(self) -> Callable[P, R]:
        return types.MethodType(self.__func__.__wrapped__, self.__self__)

    def __getattr__(self, name: str) -> Any:
        if name in ("__name__", "__qualname__"):
            return getattr(self.__func__, name)
        raise AttributeError(f"A guarded method has no attribute {name!r}.")

    def __eq__(self, other: object) -> bool:
        same = isinstance(other, GuardedMethod) and self.__func__ is other.__func__
        return same and self.__self__ is other.__self__  # type: ignore[attr-defined]

    def __hash__(self) -> int:
        return hash((id(self.__func__), id(self.__self__)))

    def __repr__(self) -> str:
        return f"<guarded {self.__func__.__qualname__} of {self.__self__!r}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return GuardedMethod, (self.__func__, self.__self__)


@overload
def guard(function: Callable[P, R], /, **options: Any) -> Guarded[P, R]: ...
@overload
def guard(
    *,
    slots: int | Slots | None = None,
    devices: object = None,
    fallback: bool | str | Iterable[str] = (),
    cpu_slots: int | Slots | None = None,
    wait: float | None = None,
    cost: Callable[..., Any] | None = None,
    split: str | Iterable[str] | None = None,
    result_device: object = None,
    retry: bool = True,
) -> Callable[[Callable[P, R]], Guarded[P, R]]: ...
def guard(
    function: Any = None,
    /,
    *,
    slots: int | Slots | None = None,
    devices: object = None,
    fallback: bool | str | Iterable[str] = (),
    cpu_slots: int | Slots | None = None,
    wait: float | None = None,
    cost: Callable[..., Any] | None = None,
    split: str | Iterable[str] | None = None,
    result_device: object = None,
    retry: bool = True,
    **unknown: object,
) -> Any:
    """Keeps a function or a method answering when its GPU is full, busy or dead::

        @oakum.guard(slots=2, split="photos", fallback={"out_of_memory"})
        def embed(photos):
            return model()(oakum.to(photos))

    On out-of-memory, from any library, a call runs again after every cache is emptied, then alone, then in
    halves, then on the CPU. If nothing works it raises ``OutOfMemory``. A dead context raises
    ``ContextLost``. Any other exception passes through. So the function must be safe to run again, and
    should find its device with ``oakum.current()``.

    ``slots``: how many calls may use each GPU at once, or a ``Slots`` shared with other functions.
    ``devices``: a list, or ``"all"``, to spread calls over. A caller's ``with device:`` overrides it.
    ``fallback``: which of ``"out_of_memory"``, ``"busy"`` and ``"context_lost"`` may send a call to the CPU.
    ``cpu_slots``: how many calls may use the CPU at once.
    ``wait``: seconds to queue before overflowing, or raising ``Busy``.
    ``cost``: gives the bytes that a call will need, from its arguments.
    ``split``: the parameters that hold a batch.
    ``result_device``: where to move the result.
    ``retry``: False never runs a call twice.

    The guarded function also has ``await f.acall(...)``, which makes the call in another thread, and
    ``f.stats()``, a frozen record of ``gpu_calls``, ``cpu_calls``, ``failures``, ``retries``, ``splits``,
    ``running`` and ``waiting``.
    """
    refuse_unknown(unknown)
    policy = read_policy(
        slots=slots,
        devices=devices,
        fallback=fallback,
        cpu_slots=cpu_slots,
        wait=wait,
        cost=cost,
        split=split,
        result_device=result_device,
        retry=retry,
    )

    def wrap(function: Any) -> Any:
        # A number of slots is each function's own, even if one decorator is used twice.
        own = {
            name: make_private(getattr(policy, name).count)
            for name, given in (("slots", slots), ("cpu_slots", cpu_slots))
            if given is not None and not isinstance(given, Slots)
        }
        own_policy = dataclasses.replace(policy, **own)  # type: ignore[arg-type]
        if isinstance(function, Decorated) and hasattr(function, "with_policy"):
            return function.with_policy(own_policy)  # It is batched, and a guard runs whole batches.
        return Guarded(function, own_policy)

    return functools.partial(decorate, wrap=wrap) if function is None else decorate(function, wrap)


def take_apart(function: Any) -> tuple[Callable[..., Any], Policy | None]:
    """The function under its guard, if it has one, and a policy whose ``cost`` takes the same arguments."""
    if not isinstance(function, Guarded | GuardedMethod):
        return function, None
    policy = function.policy
    if isinstance(function, GuardedMethod) and policy.cost is not None:
        policy = dataclasses.replace(policy, cost=functools.partial(policy.cost, function.__self__))
    return function.__wrapped__, policy


def read_arguments_with(guarded: Guarded[..., Any], read: Callable[[], Arguments] | None) -> None:
    """None are saved. Each later attempt gets its arguments from ``read``, or else the same ones."""
    guarded._job.read_arguments, guarded._job.saves_arguments = read, False


def _refuse_unless_plain(function: object, name: str) -> None:
    if not callable(function):
        raise TypeError(
            f"guard decorates a function, not {function!r}. Its options are keywords: guard(slots=2)."
        )
    body = function if inspect.isroutine(function) else type(function).__call__
    for candidate in (function, body):
        if inspect.iscoroutinefunction(candidate):
            raise TypeError(
                f"guard cannot run {name}, which is an async function. "
                "Guard a plain one, and await its acall()."
            )
        if inspect.isgeneratorfunction(candidate) or inspect.isasyncgenfunction(candidate):
            raise TypeError(
                f"guard cannot run {name}, which is a generator: its work would happen after the call had "
                "returned. Guard a function that makes one item."
            )
