"""The ``guard`` decorator."""

import dataclasses
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

from oakum.recovery.attempts import Job
from oakum.recovery.batches import Arguments
from oakum.recovery.call import Call
from oakum.recovery.policy import Policy, read_policy, refuse_unknown
from oakum.recovery.shortcut import call_guarded
from oakum.recovery.slots import Slots, make_private
from oakum.recovery.stats import GuardStats

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")


class Guarded(Generic[P, R]):
    """A guarded function. It is no plain function, so that ``model.method.acall(...)`` can bind ``self``."""

    __name__: str
    __qualname__: str
    __wrapped__: Callable[P, R]

    def __init__(self, function: Callable[P, R], policy: Policy) -> None:
        named: Any = function.func if isinstance(function, functools.partial) else function
        name = getattr(named, "__name__", type(named).__name__)
        _refuse_unless_plain(function, name)
        self.__name__ = self.__qualname__ = name
        functools.update_wrapper(self, function, updated=())
        self._job = Job(function, name, policy)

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

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as a function does: by name, or by value where cloudpickle would. Counts do not travel."""
        function: Any = self.__wrapped__
        if isinstance(function, types.FunctionType) and _find(self.__module__, self.__qualname__) is self:
            # Its name now leads to this object, and a pickler that looks it up must find the function itself.
            function = vars(self).setdefault("_twin", _copy(function, f"{self.__qualname__}._twin"))
        return _restore, (function, self.policy, self.__module__, self.__qualname__)

    def __getattr__(self, name: str) -> Any:
        if name == "_twin":  # Another process is unpickling it by name.
            return self.__reduce__()[1][0]
        raise AttributeError(f"A guarded function has no attribute {name!r}.")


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

    def decorate(function: Any) -> Any:
        if isinstance(function, staticmethod | classmethod):
            return (_ClassMethod if isinstance(function, classmethod) else staticmethod)(
                decorate(function.__func__)
            )
        # A number of slots is each function's own, even if one decorator is used twice.
        own = {
            name: make_private(getattr(policy, name).count)
            for name, given in (("slots", slots), ("cpu_slots", cpu_slots))
            if given is not None and not isinstance(given, Slots)
        }
        return Guarded(function, dataclasses.replace(policy, **own))  # type: ignore[arg-type]

    return decorate if function is None else decorate(function)


class _ClassMethod(classmethod):  # type: ignore[type-arg]
    """Since Python 3.13 a plain one would hand out an ``acall`` that is not bound to the class."""

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return GuardedMethod(self.__func__, owner or type(instance))  # type: ignore[arg-type]

    def __reduce__(self) -> tuple[Any, ...]:
        return _ClassMethod, (self.__func__,)


def read_arguments_with(guarded: Guarded[..., Any], read: Callable[[], Arguments]) -> None:
    """Each attempt after the first then gets its arguments from ``read``, and none are saved."""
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


def _find(module: str, qualname: str) -> object:
    found: object = sys.modules.get(module)
    for name in qualname.split("."):
        found = getattr(found, name, None)
    return found


def _copy(function: types.FunctionType, qualname: str) -> types.FunctionType:
    twin = types.FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
    )
    for name in ("__module__", "__name__", "__doc__", "__annotations__", "__kwdefaults__", "__dict__"):
        setattr(twin, name, getattr(function, name))
    twin.__qualname__ = qualname
    return twin


def _restore(function: Callable[..., Any], policy: Policy, module: str, qualname: str) -> Guarded[..., Any]:
    found = _find(module, qualname)
    if isinstance(found, Guarded) and vars(found).get("_twin") is function:
        return found
    restored = Guarded(function, policy)
    restored.__module__, restored.__qualname__ = module, qualname
    return restored
