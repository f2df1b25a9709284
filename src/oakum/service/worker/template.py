"""The template: it imports the frameworks and never starts the driver, so workers can fork from it."""

import contextlib
import ctypes
import gc
import importlib
import itertools
import math
import os
import sys
import time
import traceback
import warnings
from typing import NoReturn

from oakum import _native
from oakum.core.errors import Unavailable
from oakum.frameworks import forking
from oakum.service import board, code, processes
from oakum.service.protocol import Fork, Importing, Imports, Prefork, Spoiled, to_template
from oakum.service.transport.channel import Channel, File, Socket
from oakum.service.variables import Changes
from oakum.service.weights import opening, packing  # noqa: F401 - or each worker would import them.
from oakum.service.worker import imports
from oakum.service.worker.main import run_worker


def main(supervisor: int, channel_end: int, recipe: int, code_descriptor: int) -> NoReturn:
    processes.take_role("oakum-template")
    processes.die_with(supervisor)
    has_idle = bool(os.environ.pop("OAKUM_GATE", None))
    _native.want_gate(has_idle)
    if has_idle:
        _native.set_idle(math.inf)  # The supervisor decides when.
    channel = Channel(Socket(channel_end), to_template)
    os.environ.update(forking.IN_WORKERS | os.environ)
    environment, expected = dict(os.environ), Changes()
    archive = code.import_from(code_descriptor)
    added = forking.WHILE_PRELOADING.keys() - os.environ.keys()
    os.environ.update({name: forking.WHILE_PRELOADING[name] for name in added})
    # Before an import loads the driver. If this fails, a worker that has a limit meets the same error.
    with contextlib.suppress(Unavailable):
        _native.take_charge(False)
    while True:
        try:
            message, files = channel.await_message()
        except EOFError:
            os._exit(0)
        if isinstance(message, Imports):
            expected |= message.expected
            for step in message.steps:
                with imports.conditions_of(step):
                    _preload(channel, step.modules)
            gc.freeze()  # Workers then neither copy these objects' pages nor spend time collecting them.
            channel.send(Importing(None))
        elif files is None:
            sys.exit("The template has too many open files to fork a worker. Raise `ulimit -n`.")
        elif _fork_orphan(files[1 if isinstance(message, Prefork) else 2]):
            processes.die_with(supervisor)
            channel.socket.close()
            if isinstance(message, Prefork):
                message, files = _await_order(Channel(Socket(files[0].detach()), to_template))
            for name in added:
                os.environ.pop(name, None)
            archive.user = os.getpid()
            run_worker(message, files, File(recipe), imports.Recorder(environment), expected)
        del files


def _await_order(channel: Channel) -> tuple[Fork, list[File]]:
    """A worker's first step is to start the driver, which makes no context and is the same for all."""
    processes.take_role("oakum-prefork")
    try:
        # Without the front, loading the driver would put it out of reach for good.
        has_front, early = _native.front_mode() != "absent", channel.receive()
        if early or (has_front and ctypes.CDLL("libcuda.so.1").cuInit(0) == 0):
            order, files = early or channel.await_message()
            if files:
                return order, files
    except (EOFError, OSError):
        pass
    os._exit(0)


def _preload(channel: Channel, modules: list[str]) -> None:
    for package, names in itertools.groupby(modules, lambda name: name.partition(".")[0]):
        # Apart, so that one unfit submodule does not cost every worker the whole package.
        for label, group in ((package, [package]), (f"{package}.*", list(names))):
            if missing := [name for name in group if name not in sys.modules]:
                channel.send(Importing(label))
                for name in missing:
                    # A worker that needs the module will meet the same error, and report it.
                    with contextlib.suppress(Exception):
                        importlib.import_module(name)
                if reason := _why_unfit_to_fork(package):
                    channel.send(Spoiled(reason))
                    os._exit(0)


def _why_unfit_to_fork(package: str) -> str | None:
    if _native.driver_started():
        return "starts the CUDA driver"
    if package in forking.PRELOADABLE:
        return None
    # Libraries that can survive a fork stop their threads for it. OpenMP does not, and its child hangs.
    if (child := _fork()) == 0:
        os._exit(0)
    os.waitpid(child, 0)
    return "starts threads" if len(os.listdir("/proc/self/task")) > 1 else None


def _fork_orphan(board_file: File) -> bool:
    """True in a new process that the supervisor has adopted, so that it outlives the template."""
    if go_between := _fork():
        if os.waitpid(go_between, 0)[1]:
            os._exit(1)  # The supervisor gives up on unborn workers when their template dies.
        return False
    try:
        go_between = os.getpid()
        if worker := _fork():
            os.setpgid(worker, worker)  # So that whatever it starts can be ended with it.
            board.view(board_file)[board.PID] = worker
            os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    while os.getppid() == go_between:
        time.sleep(0.0005)
    return True


def _fork() -> int:
    sys.stdout.flush()
    sys.stderr.flush()
    with warnings.catch_warnings(action="ignore"):  # Python and JAX both warn of any fork beside a thread.
        return os.fork()
