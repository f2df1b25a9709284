"""An argument that a model keeps lies in its client's memory, and lasts as long as the worker does."""

import ctypes
import os
import signal

import numpy as np
import pytest

import oakum
from oakum.service.transport import outbox
from recovery.common import raises
from service import models
from service.common import LONG, family, quietly
from serving.common import serving
from support import isolated
from support.driver import wait_until

SIZE = 1 << 20


def lend(call):
    quietly()
    outbox.IDLE_BYTES = 0  # So that a block is erased as soon as it is thought to be free.
    call.wait_ready(LONG)(models.keep, np.full(SIZE, 7, "u1"))


@isolated(on="none")
def test_it_outlasts_a_client_that_closes():
    with serving() as server, oakum.connect(server.path) as other:
        with oakum.connect(server.path) as call:
            lend(call)
        assert other(models.range_of_kept) == (7, 7)


@isolated(on="none")
def test_it_outlasts_a_client_that_is_dropped_and_comes_back():
    setup = "from oakum.service.remote import gateway; gateway.STALL_SECONDS = 0.8"
    with serving(setup=setup) as server, oakum.connect(server.path) as call:
        lend(call)
        gate = models.Gate(server.folder)
        running, queued = call.submit(gate.hold), call.submit(len, np.full(SIZE, 9, "u1"))
        gate.await_arrivals()
        wait = f"until grep -q stalled {server.log_path}; do sleep 0.05; done"
        ctypes.PyDLL(None).system(wait.encode())  # It keeps the GIL.
        with raises(oakum.WorkerDied):
            running.result(LONG)
        gate.open()
        assert (queued.result(LONG), call(models.range_of_kept)) == (SIZE, (7, 7))


@pytest.mark.parametrize("victim", ["worker", "supervisor"])
@isolated(on="none")
def test_its_memory_comes_back_when_the_worker_has_died(victim):
    with serving() as server, oakum.connect(server.path) as call:
        lend(call)
        arena = call._session.connection.exchange.outbox.fd
        assert os.fstat(arena).st_blocks * 512 >= SIZE
        (supervisor,) = [pid for pid, name in family(server.pid).items() if name == "oakum-super"]
        os.kill(supervisor if victim == "supervisor" else call(os.getpid), signal.SIGKILL)
        wait_until(lambda: os.fstat(arena).st_blocks == 0)
