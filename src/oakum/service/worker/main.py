"""A new worker's first steps, from the fork to its first request."""

import contextvars
import faulthandler
import importlib
import os
import pickle
import pkgutil
import sys
from typing import NoReturn

from oakum import _native
from oakum.core.classification import Fault, classify, may_hide_out_of_memory
from oakum.core.errors import ContextLost
from oakum.core.sizes import format_size
from oakum.devices.device import device as find_device
from oakum.frameworks import forking, generators, switches
from oakum.service import board, errors, processes, weights
from oakum.service.batching.decorator import lone_call_listeners
from oakum.service.protocol import Fork, LoadFailed, Mismatch, OnCard, StepAside, to_worker
from oakum.service.settings import Recipe
from oakum.service.transport import namespaces
from oakum.service.transport.channel import Channel, File, Socket
from oakum.service.variables import Changes
from oakum.service.worker import advice, batches, exiting
from oakum.service.worker.context import find_fault
from oakum.service.worker.forwarding import Forwarder
from oakum.service.worker.handlers import Handlers
from oakum.service.worker.imports import Recorder
from oakum.service.worker.memory import DeviceMemory
from oakum.service.worker.running import Runner
from oakum.service.worker.threads import make_server
from oakum.service.worker.warmup import warm_up


class _TooSmall(ValueError):
    """No worker could ever be within ``max_host_memory``."""


# The same code meets these again. Anything else, such as a full card or a missing file, may pass.
_MISTAKES = (
    ArithmeticError,
    AssertionError,
    _TooSmall,
    AttributeError,
    ImportError,
    LookupError,
    NameError,
    SyntaxError,
    TypeError,
)


def run_worker(
    order: Fork, files: list[File], recipe_file: File, recorder: Recorder, expected: Changes
) -> NoReturn:
    channel_end, store_end, board_file, stdout, stderr = files
    cells = board.view(board_file)
    if cells[board.UNWANTED]:
        os._exit(0)
    processes.take_role("oakum-worker")
    processes.let_forks_be_terminated()
    exiting.prepare()
    os.dup2(stdout.fd, 1)
    os.dup2(stderr.fd, 2)
    recipe: Recipe = processes.read_sealed(recipe_file)
    os.lseek(board_file.fd, board.STACKS_AT, os.SEEK_SET)
    faulthandler.register(board.STACK_SIGNAL, board_file.detach())
    for file in (stdout, recipe_file):
        os.close(file.detach())
    sys.argv[:] = recipe.argv

    # The supervisor takes its closing for death, so one copy stays open while Python exits.
    channel = Channel(Socket(os.dup(channel_end.detach())), to_worker)
    forwarder = Forwarder(channel)
    forwarder.install(recipe.logs)
    memory = DeviceMemory(find_device(order.device), cells, recipe.max_host_memory)
    if order.group:
        _native.join_service(order.group, recipe.name)

    def tell_card() -> None:
        if memory.is_gpu:
            forwarder.tell(OnCard(_native.card_of(memory.device._ordinal)))

    def note_shared(size: int) -> None:
        memory.note_shared(size)
        tell_card()  # Neighbours must know of the weights while the load goes on.

    try:
        try:
            memory.set_up({} if order.is_fallback else recipe.memory)
            if memory.is_gpu:
                forking.keep_to(memory.device._ordinal, is_one_of_many=order.is_one_of_many)
            weights.connect(Socket(store_end.detach()), memory.device, note_shared)
            with recorder:
                handlers = _load(recipe, memory)
            ready = handlers.announce(memory.footprint(), memory.limit, recorder.imports())
            tell_card()
        except BaseException as error:
            weights.explain(error)
            if memory.is_gpu:
                advice.explain_request(error)  # warmup is one.
            lacked_room = classify(error) in (
                Fault.out_of_memory,
                Fault.host_memory,
            ) or may_hide_out_of_memory(error)
            gave_way, holders = _native.recent_refusal() or (False, "")
            packed = errors.pack(error)
            if holders not in packed.summary:
                packed.summary += f" {holders}"
            forwarder.flush()
            may_pass = lacked_room or not isinstance(error, _MISTAKES)
            forwarder.tell(StepAside() if gave_way else LoadFailed(packed, lacked_room, may_pass))
            sys.exit(1)
        forwarder.flush()
        for name, value in expected.items():
            if os.environ.get(name) != value:
                forwarder.tell(Mismatch(name))
                sys.exit(1)
        runner, count = (
            Runner(cells, forwarder, memory, handlers, recipe.queue_bytes, stderr.detach()),
            recipe.concurrency,
        )
        server = make_server(channel, runner, handlers, count)
        lone_call_listeners.append(batches.warn_of_lone_call)
        forwarder.tell(ready)
        del recipe  # It may hold a whole model.
        server.run()
    except BaseException as ending:
        forwarder.stop()
        status = ending.code or 0 if isinstance(ending, SystemExit) else 1
        exiting.begin(status if isinstance(status, int) else 1)
        raise


def _load(recipe: Recipe, memory: DeviceMemory) -> Handlers:
    namespaces.become_script(recipe.homes, recipe.definitions)
    for module in recipe.preload:
        importlib.import_module(module)
    load = pickle.loads(recipe.load if memory.is_gpu or recipe.cpu_load is None else recipe.cpu_load)
    if isinstance(load, str):
        load = pkgutil.resolve_name(load)
    policy, warmup = pickle.loads(recipe.policy), pickle.loads(recipe.warmup) if recipe.warmup else None
    # After those imports, which the caller had made before it set these.
    switches.apply(recipe.switches)
    generators.begin_loading(recipe.generators)
    try:
        target = load(memory.device)
    except Exception as error:
        advice.explain_load(error, load)
        raise
    generators.end_loading()
    handlers = Handlers(recipe.name, target, policy)
    if warmup is not None:
        contextvars.copy_context().run(warm_up, handlers, target, warmup, is_limited=bool(memory.limit))
    if memory.is_gpu and (verdict := find_fault(memory.device._ordinal)):
        raise ContextLost(f"Loading killed the context of {memory.device} ({verdict}).", device=memory.device)
    weights.loaded()
    memory.note_loaded()
    if memory.is_gpu:
        memory.take_reading(1 << 30)
    memory.ran_out = False
    if memory.most_on_host and memory.is_too_large():
        raise _TooSmall(
            f"max_host_memory is {format_size(memory.most_on_host)}, and a worker that has only just loaded "
            f"takes {format_size(processes.own_memory(os.getpid()))}. Raise it."
        )
    return handlers
