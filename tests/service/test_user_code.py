"""What the user's own code can do to a service: import it again, raise anything, and fork."""

import asyncio
import importlib
import itertools
import os
import sys
import warnings

import pytest

import oakum
from recovery.common import raises
from service.common import LONG, family, pids, quietly, tidy
from service.models import Gate, OnUnpickle, call, die
from support import isolated

APP = """
import os, oakum

depth = os.environ["DEPTH"] = os.environ.get("DEPTH", "") + "+"
assert len(depth) < 4, "A worker's import has started a service."

def load(device):
    return lambda nested=False: other(-2) if nested else service.health().state

def load_other(device):
    return abs

other = oakum.Service(load_other, preload=())
service = oakum.Service(load, devices=[0], preload={preload}).wait_ready()
view = service.options(timeout=60)
"""


@pytest.mark.parametrize("preload", [None, ["app"]])
@isolated
@tidy
def test_a_service_at_the_top_of_a_module_stays_asleep_in_its_own_workers(preload, tmp_path):
    (tmp_path / "app.py").write_text(APP.format(preload=preload))
    sys.path.append(str(tmp_path))
    app = importlib.import_module("app")
    with app.service, app.other.wait_ready(LONG):
        assert app.view() == "asleep"
        with oakum.cpu():
            assert app.view() == "asleep"
        assert list(family().values()).count("oakum-super") == 2
        assert app.view(nested=True) == 2


@isolated(on="none")
@tidy
def test_a_call_at_the_top_of_the_module_that_workers_import_is_refused_by_name(tmp_path):
    quietly()
    (tmp_path / "app.py").write_text("import oakum\nload = id\noakum.Service(lambda device: abs)(1)\n")
    sys.path.append(str(tmp_path))
    with oakum.Service("app:load") as service, raises(oakum.Unavailable, "importing a module", "warmup"):
        service()


@isolated(on="none")
@tidy
def test_only_system_exit_costs_a_worker():
    def throw(kind):
        raise kind("thrown")

    with oakum.Service(call) as service:
        workers = pids(service.wait_ready(LONG))
        for kind in (asyncio.CancelledError, KeyboardInterrupt, GeneratorExit, BaseException):
            assert type(service.submit(throw, kind).exception(LONG)) is kind
            with pytest.raises(kind, match="thrown"):
                service(throw, kind)
            with pytest.raises(kind, match="thrown"):
                list(service.stream(map, throw, [kind]))
        assert pids(service) == workers


@isolated(on="none")
@tidy
def test_code_that_exits_in_the_thread_that_reads_answers_does_not_stop_the_service(tmp_path):
    quietly()
    oakum.on_event(sys.exit)
    gate, called = Gate(tmp_path), []
    with oakum.Service(call) as service:
        future = service.submit(gate.hold)
        future.add_done_callback(sys.exit)
        future.add_done_callback(called.append)
        gate.open()
        assert isinstance(service.submit(OnUnpickle, sys.exit).exception(LONG), SystemExit)
        assert isinstance(service.submit(die, "kill").exception(LONG), oakum.WorkerDied)
        assert (service(abs, -1), called) == (1, [future])


@isolated(on="none")
@tidy
def test_what_was_unfinished_at_a_fork_fails_in_the_child_and_goes_on_in_the_parent(tmp_path):
    warnings.simplefilter("ignore", DeprecationWarning)  # Of forking beside a thread.
    gate, called = Gate(tmp_path), []
    with oakum.Service(call, workers=2) as service, service.stream(itertools.count) as stream:
        assert next(stream) == 0
        futures = [service.submit(gate.hold, number) for number in range(3)]
        futures[0].add_done_callback(called.append)
        if not (child := os.fork()):
            try:
                with raises(oakum.Unavailable, "parent"):
                    next(stream)
                errors = [type(future.exception(0)) for future in futures]
                os._exit((errors, called) != ([oakum.Unavailable] * 3, []))
            finally:
                os._exit(2)
        status = os.waitpid(child, 0)[1]
        gate.open()
        assert ([future.result(LONG) for future in futures], next(stream), status) == ([0, 1, 2], 1, 0)
