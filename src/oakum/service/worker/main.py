"""A new worker's first steps, from the fork to its first request."""

import contextvars
import importlib
import os
import pickle
import pkgutil
import sys
from typing import NoReturn

from oakum.core.errors import ContextLost
from oakum.devices.device import device as find_device
from oakum.frameworks import forking, generators, switches
from oakum.service import board, errors, processes, transport, weights
from oakum.service.messages import Fork, LoadFailed, Mismatch, Ready, Recipe
from oakum.service.transport import namespaces
from oakum.service.wire import Wire, adopt, close_all
from oakum.service.worker import advice, exiting
from oakum.service.worker.forwarding import Forwarder
from oakum.service.worker.handlers import FINISHED, Handlers
from oakum.service.worker.imports import Changes, Recorder
from oakum.service.worker.serving import Server
from oakum.service.worker.tenancy import Tenancy


def run_worker(
    order: Fork, descriptors: list[int], recipe_descriptor: int, recorder: Recorder, expected: Changes
) -> NoReturn:
    wire_end, store_end, board_descriptor, stdout, stderr = descriptors
    processes.take_role("oakum-worker")
    exiting.prepare()
    os.dup2(stdout, 1)
    os.dup2(stderr, 2)
    cells = board.view(board_descriptor)
    recipe: Recipe = processes.read_sealed(recipe_descriptor)
    close_all([stdout, stderr, board_descriptor, recipe_descriptor])
    sys.argv[:] = recipe.argv

    wire = Wire(
        adopt(os.dup(wire_end))
    )  # The supervisor takes its closing for death, so one copy stays open.
    forwarder = Forwarder(wire)
    forwarder.install(recipe.logs)
    tenancy = Tenancy(find_device(order.device), cells)
    try:
        try:
            tenancy.move_in({} if order.is_fallback else recipe.memory)
            if tenancy.is_gpu:
                forking.keep_to(tenancy.device._ordinal, is_one_of_many=order.is_one_of_many)
            weights.connect(adopt(store_end), tenancy.device, tenancy.note_shared)
            with recorder:
                handlers = _load(recipe, tenancy)
            ready = Ready(tenancy.footprint(), tenancy.limit, recorder.imports(), handlers.rules())
        except BaseException as error:
            weights.explain(error)
            if tenancy.is_gpu:
                advice.explain_request(error)  # warmup is one.
            forwarder.flush()
            forwarder.tell(LoadFailed(errors.pack(error)))
            sys.exit(1)
        forwarder.flush()
        for name, value in expected.items():
            if os.environ.get(name) != value:
                forwarder.tell(Mismatch(name))
                sys.exit(1)
        server = Server(wire, cells, forwarder, tenancy, handlers, recipe.queue_bytes)
        forwarder.tell(ready)
        del recipe  # It may hold a whole model.
        server.run()
    except BaseException as ending:
        forwarder.stop()
        status = ending.code or 0 if isinstance(ending, SystemExit) else 1
        exiting.begin(status if isinstance(status, int) else 1)
        raise


def _load(recipe: Recipe, tenancy: Tenancy) -> Handlers:
    namespaces.become_script(recipe.homes, recipe.definitions)
    for module in recipe.preload:
        importlib.import_module(module)
    load = pickle.loads(recipe.load if tenancy.is_gpu or recipe.cpu_load is None else recipe.cpu_load)
    if isinstance(load, str):
        load = pkgutil.resolve_name(load)
    policy, warmup = pickle.loads(recipe.policy), recipe.warmup and pickle.loads(recipe.warmup)
    # After those imports, which the caller had made before it set these.
    switches.apply(recipe.switches)
    generators.begin_loading(recipe.generators)
    try:
        target = load(tenancy.device)
    except Exception as error:
        advice.explain_load(error, load)
        raise
    generators.end_loading()
    handlers = Handlers(recipe.name, target, policy)
    if isinstance(warmup, tuple):
        contextvars.copy_context().run(_warm_up, handlers, warmup)
    if verdict := tenancy.fault():
        raise ContextLost(
            f"Loading killed the context of {tenancy.device} ({verdict}).", device=tenancy.device
        )
    weights.loaded()
    tenancy.note_loaded()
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
