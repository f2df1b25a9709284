"""Puts what ``load`` returned, and its methods, under the guard."""

import collections
import contextlib
import dataclasses
import functools
import inspect
import itertools
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextvars import ContextVar
from types import CoroutineType, SimpleNamespace
from typing import Any

from oakum import frameworks
from oakum.core.spelling import suggest
from oakum.recovery.decorated import Decorated
from oakum.recovery.guard import Guarded, GuardedMethod, read_arguments_with, take_apart
from oakum.recovery.policy import Policy, read_policy
from oakum.service.batching.decorator import Batched
from oakum.service.batching.merging import Merger
from oakum.service.conversion import signature_of
from oakum.service.protocol import DESCRIBE, MOST_AT_ONCE, Imports, Ready, Rules
from oakum.service.settings import rules_of
from oakum.service.worker import batches, coroutines, plain

FINISHED = object()
_MOST_LISTED = 20
# Their names must fit on the status page.
_MOST_METHODS = 1000

#: Unpickles the request's arguments, so that each attempt gets them as they were sent.
read_arguments: ContextVar[Callable[[], Any]] = ContextVar("read_arguments")


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Handler:
    name: str
    run: Guarded[..., Any]
    """For a stream it returns the iterator and its first item, so that only getting that far is retried.

    For a batch it takes the requests and a ``Trial``.
    """
    advance: Callable[[Iterator[Any]], Any]
    policy: Policy
    result_label: str
    interface: plain.Interface
    merger: Merger | None = None
    is_capped: bool = False
    """It has ``slots``, of which a worker's batches take one."""


class Handlers:
    def __init__(self, name: str, target: object, policy: Policy) -> None:
        self._kind = type(target).__name__
        if isinstance(target, Mapping) and _is_only_a_mapping(target) and any(map(callable, target.values())):
            target = _as_object(target)
        self._name, self._target, self._policy = name, target, policy
        self.sample: dict[str, Any] = {}
        """The tensors that the warm-up took and gave."""
        self._made: dict[tuple[str, bool], Handler] = {}
        # Static lookups, since properties may do anything.
        found = ((each, inspect.getattr_static(target, each, None)) for each in dir(target))
        self._methods = {
            each: getattr(value, "__func__", value)
            if isinstance(value, staticmethod | classmethod)
            else value
            for each, value in found
            if not each.startswith("_") and (callable(value) or isinstance(value, classmethod))
        }
        if not callable(target) and (not self._methods or _is_data(target)):
            raise TypeError(
                f"load must return a callable, or an object with methods, or a mapping of callables, "
                f"not {self._kind}. It is given the device, and what it returns is given the requests."
            )
        if policy.split:
            self._check_split()
        self._all = {**self._methods, "": self._find("")} if callable(target) else self._methods
        self._batched = {each for each, value in self._all.items() if isinstance(value, Batched)}
        self.has_batches = bool(self._batched)

    def announce(self, footprint: int, limit: int | None, imports: Imports) -> Ready:
        listed = itertools.islice(sorted(self._all.items()), _MOST_METHODS)
        yields = {name: _is_known_to_stream(each) for name, each in listed}
        return Ready(footprint, limit, imports, self._rules(), yields)

    def _describe(self, methods: list[str]) -> dict[str, Any]:
        found = {name: self.get(name, _yields(self._find(name))).interface.describe() for name in methods}
        if "" in found and self.sample:
            found[""] |= self.sample
        return found

    def _rules(self) -> dict[str, Rules]:
        """Of each method that is batched, or has a guard of its own. The callable itself is ""."""
        # A group is named after its first method, which is the same in every worker.
        groups, found = dict.fromkeys([self._policy.slots, self._policy.cpu_slots], ""), {}
        for name, value in sorted(self._all.items()):
            if isinstance(value, Guarded | GuardedMethod | Batched):
                policy = value.policy or self._policy
                found[name] = rules_of(policy, lambda slots, name=name: groups.setdefault(slots, f".{name}"))  # type: ignore[misc]
            if isinstance(value, Batched):
                found[name].batch = min(value.batching.max_size, MOST_AT_ONCE)
                found[name].max_wait = value.batching.max_wait
        return found

    def find_batched(self, method: str) -> Handler | None:
        """None too if looking it up gives something else, or raises. Running the request then shows what."""
        if method in self._batched:
            with contextlib.suppress(Exception):
                if (handler := self.get(method, False)).merger is not None:
                    return handler
        return None

    def yields(self) -> bool:
        return _yields(self._find(""))

    def get(self, method: str, is_stream: bool) -> Handler:
        handler = self._made.get((method, is_stream))
        if handler is None:
            handler = self._made[method, is_stream] = self._make(method, is_stream)
        return handler

    def _find(self, method: str) -> Any:
        target: Any = self._target
        if method == DESCRIBE:
            return Guarded(self._describe, read_policy())
        if not method and callable(target):
            return target.__call__ if isinstance(type(target).__call__, Decorated) else target
        found = getattr(target, method, None) if method else None
        if callable(found):
            return found
        names = list(self._methods)
        choices = ", ".join(names[:_MOST_LISTED]) or "none"
        if len(names) > _MOST_LISTED:
            choices += f" and {len(names) - _MOST_LISTED} more"
        what = f"The {self._kind} that {self._name} returned"
        if method:
            way_out = suggest(method, names, f"Its methods are: {choices}.")
            raise AttributeError(f"{what} has no method {method!r}. {way_out}")
        raise TypeError(f"{what} cannot be called. Choose a method with .method(name): {choices}.")

    def _make(self, method: str, is_stream: bool) -> Handler:
        name = f"{self._name}.{method}" if method else self._name
        function, batching = self._find(method), None
        if isinstance(function, Batched) and method in self._batched:
            function, batching = function.function, function.batching
            if is_stream:
                raise TypeError(f"{name} is batched, so it cannot stream. Call it, or use .map(items).")
        function, own_policy = take_apart(function)
        policy, signature = own_policy or self._policy, signature_of(function)
        if own_policy is None and policy.split:
            policy = dataclasses.replace(policy, split=_batches_of(function, policy.split))
        # The caller decides where and when a request runs, and every result goes to the host.
        local = dataclasses.replace(
            policy,
            slots=None,
            cpu_slots=None,
            devices=None,
            fallback=frozenset(),
            wait=None,
            result_device=None,
        )
        if not is_stream and _yields(function):
            raise TypeError(f"{name} yields its results, so call it with .stream(...) or .astream(...).")
        interface = plain.Interface(function, is_batched=batching is not None)
        function = _named(name, signature, function)
        once = dataclasses.replace(local, cost=None, split=(), retry=False)
        advance = Guarded(_named(name, None, lambda items: next(items, FINISHED)), once)
        if batching is not None:
            merger, is_capped = Merger(name, signature, batching), bool(policy.slots or policy.cpu_slots)
            run = batches.guard_batches(function, merger, local)
            return Handler(name, run, advance, policy, f"The result of {name}", interface, merger, is_capped)
        if is_stream:
            function, local = _starter(name, function), dataclasses.replace(local, split=())
        run = Guarded(function, local)
        read_arguments_with(run, lambda: read_arguments.get()())
        return Handler(name, run, advance, policy, f"The result of {name}", interface)

    def _check_split(self) -> None:
        names = [*self._methods, ""] if callable(self._target) else self._methods
        known = {name for method in names for name in _batches_of(self._find(method), self._policy.split)}
        for name in self._policy.split:
            if name not in known:
                raise ValueError(f"split names {name!r}, which is not a parameter of what load returned.")


def _is_only_a_mapping(value: object) -> bool:
    own = {name for name in dir(type(value)) if not name.startswith("_")}
    return not callable(value) and own <= {*dir(collections.OrderedDict), *dir(collections.defaultdict)}


def _as_object(methods: Mapping[Any, Any]) -> object:
    for name, value in methods.items():
        if not (isinstance(name, str) and name.isidentifier() and name[0] != "_" and callable(value)):
            raise TypeError(
                "Each key of the mapping that load returns must be a method's name, such as 'embed', and "
                f"each value a callable. It has {name!r:.80}: {type(value).__name__}."
            )
    return SimpleNamespace(**methods)


def _is_data(value: object) -> bool:
    """It has methods, but it is an answer: the function that gives answers was passed as ``load``."""
    is_plain = type(value).__module__ == "builtins" or isinstance(value, str)
    return is_plain or frameworks.adapter_for(value) is not None


def _is(kind: Callable[[object], bool], function: object) -> bool:
    return kind(function) or kind(type(function).__call__)


def _batches_of(function: object, split: tuple[str, ...]) -> tuple[str, ...]:
    signature = signature_of(function)
    return tuple(name for name in split if signature and name in signature.parameters)


def _yields(function: object) -> bool:
    return _is(inspect.isgeneratorfunction, function) or _is(inspect.isasyncgenfunction, function)


def _is_known_to_stream(function: object) -> bool:
    """Looking at an attribute that is merely callable may raise anything."""
    with contextlib.suppress(Exception):
        return _yields(function) or plain.promises_items(function)
    return False


def _named(
    name: str, signature: inspect.Signature | None, function: Callable[..., Any]
) -> Callable[..., Any]:
    """A plain function. The guard's messages and events then name the service, rather than "<lambda>"."""

    def call(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        return coroutines.wait_for(result) if type(result) is CoroutineType else result

    call.__name__ = call.__qualname__ = name
    call.__signature__ = signature  # type: ignore[attr-defined]
    return call


def _starter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def start(*args: Any, **kwargs: Any) -> tuple[Iterator[Any], Any]:
        items = function(*args, **kwargs)
        if isinstance(items, AsyncIterator) and not isinstance(items, Iterator):
            items = coroutines.iterate(items)
        if not isinstance(items, Iterator):
            raise TypeError(f"{name} returned {type(items).__name__}, and .stream(...) needs it to yield.")
        return items, next(items, FINISHED)

    return start
