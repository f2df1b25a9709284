"""Runs batches under the guard, whose ladder halves one that does not fit."""

import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

from oakum.frameworks import adapter_for
from oakum.frameworks.sending import rows_to_send
from oakum.recovery.batches import Items
from oakum.recovery.guard import Guarded, read_arguments_with
from oakum.recovery.policy import Policy
from oakum.service.batching import results
from oakum.service.batching.merging import Merger
from oakum.service.current import scope
from oakum.service.worker.request import UNANSWERED, Request


class Trial:
    """What became of one batch in the ladder."""

    def __init__(self, take: Callable[[Request, Any], object]) -> None:
        self.take = take
        """Gets each entry before the function runs again, since that may reuse its output."""

    requests: Sequence[Request] = ()
    """Those that the function was last called with."""
    largest = 0
    """The most that it answered at once."""


def guard_batches(function: Callable[..., Any], merger: Merger, policy: Policy) -> Guarded[..., None]:
    """The result takes ``unanswered(requests)`` and a ``Trial``, and sets each request's ``entry``."""

    def run(requests: Sequence[Request], trial: Trial) -> None:
        scope.get().requests = trial.requests = requests
        args, kwargs = merger.merge([request.take_arguments() for request in requests])
        entries = results.cut(merger.name, function(*args, **kwargs), len(requests), rows_to_send)
        for request, entry in zip(requests, entries, strict=True):
            request.entry = trial.take(request, entry)
        trial.largest = max(trial.largest, len(requests))

    def cost(requests: Sequence[Request], trial: Trial) -> Any:
        args, kwargs = merger.merge([request.read_arguments() for request in requests])
        return policy.cost(*args, **kwargs)  # type: ignore[misc]

    run.__name__ = run.__qualname__ = merger.name
    guarded = Guarded(run, dataclasses.replace(policy, split=("requests",), cost=policy.cost and cost))
    read_arguments_with(guarded, None)
    return guarded


def unanswered(requests: list[Request]) -> Items:
    """The ladder remembers what fitted for each width, so long items do not shrink batches of short ones."""
    items = Items(request for request in requests if request.entry is UNANSWERED)
    if items and (arguments := items[0].arguments):
        arrays = (each for each in (*arguments[0], *arguments[1].values()) if adapter_for(each))
        items.width = sum(math.prod(array.shape) for array in arrays)
    items.width += int(max((request.traits.size for request in items), default=0))
    return items


@functools.cache
def warn_of_lone_call(name: str) -> None:
    logging.getLogger("oakum").warning(
        "%s is batched, but a request called it directly, so it ran as a batch of one. For requests to share "
        "batches, load must return it, or an object of which it is a method, with no wrapper around it.",
        name,
    )
