"""Handing over from one worker to the next, where a fault, a restart, a stream and a lack of room meet."""

import itertools
import os

import pytest

import oakum
from recovery.common import raises
from service import models
from service.common import LONG, MIB, free_memory, pids, quietly, tidy
from service.models import Gate, call, die
from support import isolated
from support.driver import wait_until


def fill(mebibytes, then=None):
    models.held = oakum.allocate(mebibytes * MIB)
    return then and die(then)


def call_here(device):
    """Workers then import this module as they load, and not in the moment after a fault."""
    return call(device)


@pytest.mark.parametrize("limit", [None, "128MiB"])
@isolated
@tidy
def test_a_restart_just_after_a_fault_lets_the_standby_finish_its_request(limit, tmp_path):
    quietly()
    gate = Gate(tmp_path)

    def run_out_or_grow():
        gate.hold()
        return fill(100 if limit else 300)

    with oakum.Service(call_here, standby=1, limit=limit) as service:
        service.wait_ready(LONG)
        guilty = service.submit(fill, 100, "fault")
        # It starts while the worker before it has the memory, and asks for it once it has been dismissed.
        innocent = service.submit(run_out_or_grow)
        assert isinstance(guilty.exception(LONG), oakum.ContextLost)
        gate.await_arrivals()
        with raises(oakum.DeadlineExceeded):
            service.restart(0)
        wait_until(lambda: not set(gate.arrivals()) & set(pids(service)))
        gate.open()
        try:
            assert isinstance(innocent.exception(10), type(None) if limit else oakum.OutOfMemory)
            assert service.wait_ready(LONG).health().state == "ready"
        finally:
            service.close(0)


@pytest.mark.parametrize("limit", [None, "200MiB"])
@isolated
@tidy
def test_a_standby_that_does_not_fit_does_not_turn_a_fault_into_an_outage(limit):
    quietly()

    def load(device):
        fill(150)
        return call(device)

    with oakum.Service(load, standby=1, limit=limit) as service:
        with raises(oakum.Unavailable):
            service.wait_ready(LONG)
        for how, error in (("kill", oakum.WorkerDied), ("fault", oakum.ContextLost)):
            wait_until(lambda: service.health().state == "degraded")
            guilty, innocent = service.submit(die, how), service.submit(abs, -1)
            assert isinstance(guilty.exception(LONG), error)
            assert service.health().ok
            assert innocent.result(LONG) == 1


@pytest.mark.parametrize("standby", [0, 1])
@isolated
@tidy
def test_a_stream_that_outlasts_a_restart_keeps_its_part_of_the_limit(standby):
    quietly()
    empty = free_memory()

    def count():
        fill(90)
        yield from zip(itertools.count(), itertools.repeat(os.getpid()))

    with oakum.Service(call, standby=standby, limit="100MiB") as service:
        with service.wait_ready(LONG).stream(count) as stream:
            _, old = next(stream)
            assert service.restart(LONG).health().state == "ready"
            with raises(oakum.Busy):
                service.options(wait=0.1)(fill, 90)
            waiting = service.submit(fill, 90)
            assert empty - free_memory() <= 100 * MIB
            assert list(itertools.islice(stream, 20)) == [(number, old) for number in range(1, 21)]
        assert waiting.result(LONG) is None
        assert old not in pids(service.wait_ready(LONG))
        assert empty - free_memory() <= 100 * MIB
