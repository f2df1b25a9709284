"""A new worker's first request, which loads the kernels that the next ones need."""

import copy
from typing import Any

from oakum.recovery.batches import Arguments
from oakum.service.batching.merging import Traits
from oakum.service.protocol import MOST_AT_ONCE
from oakum.service.transport.pickling import dumps
from oakum.service.worker import batches
from oakum.service.worker.handlers import FINISHED, Handler, Handlers, read_arguments
from oakum.service.worker.request import Request


def warm_up(handlers: Handlers, args: tuple[Any, ...]) -> None:
    handler = handlers.get("", handlers.yields())
    if handler.merger is not None:
        traits = handler.merger.examine(args, {})
        # Libraries choose other kernels for a full batch than for one request.
        for count in {
            1: None,
            max(1, min(int(handler.merger.batching.max_size / traits.size), MOST_AT_ONCE)): None,
        }:
            _run_batch(handler, [_Copy(args, traits) for _ in range(count)])
        return
    read_arguments.set(lambda: (args, {}))
    result = handler.run(*args)
    if handlers.yields():
        items, item = result
        while item is not FINISHED:
            item = handler.advance(items)
    else:
        dumps(result)  # The first copy to the host loads kernels too.


class _Copy(Request):
    def __init__(self, args: tuple[Any, ...], traits: Traits) -> None:
        self._args, self.traits = args, traits
        self.read_arguments()

    def read_arguments(self) -> Arguments:
        self.arguments = self.arguments or (copy.deepcopy(self._args), {})
        return self.arguments


def _run_batch(handler: Handler, requests: list[Request]) -> None:
    handler.run(batches.unanswered(requests), batches.Trial(lambda request, entry: entry))
    if isinstance(entry := requests[0].entry, BaseException):
        raise entry
    dumps(entry)
