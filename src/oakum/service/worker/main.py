"""A new worker's first steps, from the fork to its first request."""

import importlib
import os
import pickle
import pkgutil
import sys
import traceback
from typing import NoReturn

from oakum.core.errors import ContextLost
from oakum.devices.device import device as find_device
from oakum.frameworks import forking
from oakum.service import board, errors, processes, transport, weights
from oakum.service.messages import Fork, LoadFailed, Ready, Recipe
from oakum.service.wire import Wire, adopt, close_all
from oakum.service.worker import advice
from oakum.service.worker.forwarding import Forwarder
from oakum.service.worker.handlers import FINISHED, Handlers
from oakum.service.worker.serving import Server
from oakum.service.worker.tenancy import Tenancy


def run_worker(order: Fork, descriptors: list[int], recipe_descriptor: int) -> NoReturn:
    wire_end, store_end, board_descriptor, stdout, stderr = descriptors
    processes.take_role("oakum-worker")
    os.dup2(stdout, 1)
    os.dup2(stderr, 2)
    cells = board.view(board_descriptor)
    recipe: Recipe = processes.read_sealed(recipe_descriptor)
    close_all([stdout, stderr, board_descriptor, recipe_descriptor])
    sys.argv[:] = recipe.argv

    wire = Wire(adopt(wire_end))
    forwarder = Forwarder(wire)
    forwarder.install(recipe.log_levels)
    tenancy = Tenancy(find_device(order.device), cells)
    try:
        try:
            tenancy.move_in({} if order.is_fallback else recipe.memory)
            weights.connect(adopt(store_end), tenancy.device, tenancy.note_shared)
            handlers = _load(recipe, tenancy)
            ready = Ready(tenancy.footprint(), tenancy.limit, forking.imported_modules(), handlers.rules())
        except BaseException as error:
            weights.explain(error)
            if tenancy.is_gpu:
                advice.explain_request(error)  # warmup is one.
            forwarder.flush()
            forwarder.tell(LoadFailed(errors.pack(error)))
            os._exit(1)
        forwarder.flush()
        forwarder.tell(ready)
        largest_result = recipe.queue_bytes
        del recipe  # It may hold a whole model.
        Server(wire, cells, forwarder, tenancy, handlers, largest_result).run()
    except SystemExit as exit:
        if not isinstance(exit.code, int | None):
            print(exit.code, file=sys.stderr)
        status = exit.code if isinstance(exit.code, int) else int(exit.code is not None)
    except BaseException:
        traceback.print_exc()
        status = 1
    forwarder.flush()
    os._exit(status)


def _load(recipe: Recipe, tenancy: Tenancy) -> Handlers:
    for module in recipe.preload:
        importlib.import_module(module)
    forking.reseed()
    load = pickle.loads(recipe.load if tenancy.is_gpu or recipe.cpu_load is None else recipe.cpu_load)
    if isinstance(load, str):
        load = pkgutil.resolve_name(load)
    try:
        target = load(tenancy.device)
    except Exception as error:
        advice.explain_load(error, load)
        raise
    handlers = Handlers(recipe.name, target, pickle.loads(recipe.policy))
    if recipe.warmup is not None:
        _warm_up(handlers, pickle.loads(recipe.warmup))
    if verdict := tenancy.fault():
        raise ContextLost(
            f"Loading killed the context of {tenancy.device} ({verdict}).", device=tenancy.device
        )
    weights.loaded()
    if tenancy.is_gpu:
        tenancy.take_reading(1 << 30)
    tenancy.ran_out = False
    return handlers


def _warm_up(handlers: Handlers, args: tuple[object, ...]) -> None:
    handler = handlers.get(b"", handlers.yields())
    result = handler.run(*args)
    if handlers.yields():
        items, item = result
        while item is not FINISHED:
            item = handler.advance(items)
    else:
        transport.dumps(result)  # The first copy to the host loads kernels too.
