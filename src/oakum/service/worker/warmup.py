"""A new worker's first request, which loads the kernels that the next ones need."""

import contextlib
import copy
import inspect
import pickle
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any

from oakum.recovery.batches import Arguments
from oakum.service.batching.merging import Traits
from oakum.service.current import Scope, scope
from oakum.service.protocol import MOST_AT_ONCE
from oakum.service.transport.pickling import dumps
from oakum.service.worker import batches, coroutines, plain
from oakum.service.worker.handlers import FINISHED, Handler, Handlers, read_arguments
from oakum.service.worker.request import Request


def warm_up(
    handlers: Handlers,
    model: object,
    args: tuple[Any, ...] | Callable[[Any], object] | str,
    *,
    is_limited: bool = False,
) -> None:
    """``args`` may be a function of the model instead, or its name."""
    scope.set(Scope(0, [_Copy((), Traits(0, None, 1))]))
    if not isinstance(args, tuple):
        result = (pkgutil.resolve_name(args) if isinstance(args, str) else args)(model)
        if inspect.iscoroutine(result):
            coroutines.wait_for(result)
        return
    handler = handlers.get("", handlers.yields())
    if handler.merger is not None:
        traits = handler.merger.examine(args, {})
        # Libraries choose other kernels for a full batch than for one request.
        full = min(int(handler.merger.batching.max_size / traits.size), MOST_AT_ONCE)
        result = _run_batch(handler, [_Copy(args, traits)])
        # Under a limit, every standby would be given the memory of a full batch, and the worker the rest.
        if full > 1 and not is_limited:
            _run_batch(handler, [_Copy(args, traits) for _ in range(full)])
        _note_sample(handlers, handler, args, pickle.loads(result))
        return
    read_arguments.set(lambda: (args, {}))
    result = handler.run(*args)
    if handlers.yields():
        items, item = result
        while item is not FINISHED:
            item = handler.advance(items)
    else:
        dumps(result)  # The first copy to the host loads kernels too.
        _note_sample(handlers, handler, args, result)


def _note_sample(handlers: Handlers, handler: Handler, args: tuple[Any, ...], result: Any) -> None:
    """Only HTTP asks for it, so what cannot be described is no reason to fail."""
    with contextlib.suppress(Exception):
        outputs = result if isinstance(result, Mapping) else {"output": result}
        inputs = dict(zip(handler.interface.parameters, args, strict=False))
        handlers.sample = {"inputs": plain.tensors_of(inputs), "outputs": plain.tensors_of(outputs)}


class _Copy(Request):
    id, levels = "warmup", None

    def __init__(self, args: tuple[Any, ...], traits: Traits) -> None:
        self._args, self.traits = args, traits
        self.read_arguments()

    def is_cancelled(self) -> bool:
        return False

    def read_arguments(self) -> Arguments:
        self.arguments = self.arguments or (copy.deepcopy(self._args), {})
        return self.arguments


def _run_batch(handler: Handler, requests: list[Request]) -> bytes:
    handler.run(batches.unanswered(requests), batches.Trial(lambda request, entry: entry))
    if isinstance(entry := requests[0].entry, BaseException):
        raise entry
    return dumps(entry)
