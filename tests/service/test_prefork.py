"""The process that is forked ahead, and starts the driver before it is needed."""

import os
import signal
import sys

import pytest

import oakum
from oakum.service.status import BEAT
from recovery.common import raises
from service.common import (
    LONG,
    MIB,
    descriptors,
    family,
    free_memory,
    kinds,
    named,
    on_the_card,
    quietly,
    reap_orphans,
    tidy,
)
from service.models import call, die
from support import isolated
from support.driver import wait_until


def preforks():
    return [pid for pid, name in family().items() if name == "oakum-prefork"]


def await_prefork():
    wait_until(preforks)
    return named("oakum-prefork")


def await_beats(service, count):
    cells = service._look()[1].cells
    for _ in range(count):
        wait_until(lambda last=cells[BEAT]: cells[BEAT] != last)


def surroundings():
    return dict(os.environ), sorted(sys.modules), len(os.listdir("/proc/self/fd")), str(oakum.current())


@pytest.mark.parametrize("options", [{}, {"limit": "64MiB", "spill": "8MiB"}])
@isolated
@tidy
def test_it_becomes_the_next_worker_which_is_like_any_other(options):
    quietly()
    with oakum.Service(call, **options).wait_ready(LONG) as service:
        expected = service(surroundings)
        for _ in range(2):
            pid = await_prefork()
            assert pid not in [each.pid for each in on_the_card()]
            with raises(oakum.ContextLost):
                service(die, "fault")
            assert (service(os.getpid), service(surroundings)) == (pid, expected)
        if options:
            with raises(oakum.OutOfMemory):
                service(lambda: oakum.allocate(100 * MIB).size)


@isolated(on=["simulator", "gpu"])
def test_it_is_gone_while_the_service_sleeps(machine):
    quietly()
    with oakum.Service(call, idle=0.5) as service:
        wait_until(lambda: service(abs, 1) and preforks())
        if machine == "gpu":
            wait_until(lambda: service(abs, 1) and "/dev/nvidiactl" in descriptors(named("oakum-prefork")))
        wait_until(lambda: service.health().state == "asleep")
        assert preforks() == []
        await_beats(service, 3)
        assert (sorted(family().values()), service(abs, -1)) == (
            ["oakum-super", "oakum-template", "oakum-worker"],
            1,
        )


@isolated
@tidy
def test_a_cpu_pool_has_none():
    with oakum.Service(call, devices=["cpu"]).wait_ready(LONG) as service:
        await_beats(service, 4)
        assert preforks() == []


@isolated
@tidy
def test_it_has_all_that_the_template_has_imported(tmp_path):
    def load(device):
        inherited = "numpy" in sys.modules
        if (tmp_path / "more").exists():
            import numpy  # noqa: F401
        return lambda: inherited

    with oakum.Service(load).wait_ready(LONG) as service:
        await_prefork()
        (tmp_path / "more").touch()
        assert not service.restart(LONG)()
        await_prefork()
        assert service.restart(LONG)()


@isolated
@tidy
def test_its_death_costs_nothing_and_it_dies_with_the_supervisor():
    events, empty = quietly(), free_memory()
    with oakum.Service(call).wait_ready(LONG) as service:
        os.kill(pid := await_prefork(), signal.SIGKILL)
        wait_until(lambda: pid not in family())
        assert service.restart(LONG)(abs, -1) == 1
        assert kinds(events) == [("restart", "requested")]
        os.kill(pid := await_prefork(), signal.SIGSTOP)  # So that it cannot see its socket close.
        os.kill(named("oakum-super"), signal.SIGKILL)
        wait_until(lambda: reap_orphans() or pid not in family())
    wait_until(lambda: reap_orphans() or not family())
    assert free_memory() == empty
