"""A client that closes, stops or is turned away harms neither its own requests nor another client's."""

import collections
import contextlib
import os
import random
import resource
import signal
import threading
import time

import numpy as np
import psutil

import oakum
from recovery.common import raises
from service.common import LONG, tidy
from service.models import Gate, call
from serving.common import in_fork
from support import isolated
from support.driver import wait_until

on_the_cpu = isolated(on="none")


def stopped_client(service, gate, count, *request):
    """A fork that has queued so many requests, and reads no answer."""

    def queue_and_stop():
        futures = [service.submit(gate.hold), *(service.submit(*request) for _ in range(count))]
        wait_until(lambda: service._handle.session.connection.unread() == 0)
        os.kill(os.getpid(), signal.SIGSTOP)
        return sum(future.exception(LONG) is None for future in futures[1:])

    pid, result = in_fork(queue_and_stop)
    wait_until(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
    gate.open()

    def resume():
        os.kill(pid, signal.SIGCONT)
        return result()

    return resume


@on_the_cpu
@tidy
def test_a_result_that_is_read_after_close_is_still_its_own(tmp_path):
    gate = Gate(tmp_path)

    def ones():
        yield np.ones(100_000)

    def read_late():
        stream = service.stream(ones)
        service.close()
        gate.hold()
        return np.unique(next(stream)).tolist()

    with oakum.Service(call) as service:
        _, result = in_fork(read_late)
        gate.await_arrivals()
        for future in [service.submit(np.full, 100_000, 7.0) for _ in range(50)]:
            future.result(LONG)
        gate.open()
        assert result() == [1.0]


@on_the_cpu
@tidy
def test_a_call_that_races_close_runs_at_most_once():
    def load(device):
        runs = collections.Counter()
        return lambda key: runs.update([key]) if key else max(runs.values())

    class Key:
        def __init__(self, text):
            self.text = text

        def __reduce__(self):
            time.sleep(chance.uniform(0, 0.0006))  # As copying a large array does, it lets others run.
            return str, (self.text,)

    def race():
        def keep_calling():
            with raises(oakum.Unavailable, "closed"):
                for number in range(10**9):
                    service(Key(f"{seed} {number}"))
            ended.append(True)

        service(f"{seed} first")
        caller, ended = threading.Thread(target=keep_calling), []
        caller.start()
        time.sleep(chance.uniform(0, 0.003))
        service.close()
        caller.join(LONG)
        return ended

    with oakum.Service(load) as service:
        for seed in range(200):
            chance = random.Random(seed)
            assert in_fork(race)[1]() == [True]
        assert service(None) == 1


@on_the_cpu
@tidy
def test_a_stopped_client_whose_requests_print_holds_no_worker(tmp_path):
    with oakum.Service(call) as service:
        resume = stopped_client(service, Gate(tmp_path), 600, print, "a line")
        wait_until(lambda: service.health().completed == 601)
        assert (service(abs, -1), resume()) == (1, 600)


@on_the_cpu
@tidy
def test_a_stopped_clients_large_results_take_no_descriptors(tmp_path):
    with oakum.Service(call).wait_ready(LONG) as service:
        supervisor = psutil.Process(service.health().workers[0].pid).parent()
        before = supervisor.num_fds()
        resume = stopped_client(service, Gate(tmp_path), 600, np.zeros, 5000)
        wait_until(lambda: service.health().completed == 601)
        grown = supervisor.num_fds() - before
        assert resume() == 600
        assert grown < 5


@on_the_cpu
@tidy
def test_the_fork_that_is_one_too_many_is_refused_until_there_is_room(tmp_path):
    resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
    first, others, results = Gate(tmp_path, "first"), Gate(tmp_path, "others"), []

    def is_served():
        with contextlib.suppress(oakum.Unavailable):
            return service(abs, -1)

    def stay():
        try:
            return others.hold(service(abs, -1))
        except oakum.Unavailable as error:
            others.hold(first.hold())
            wait_until(is_served)
            return str(error)

    with oakum.Service(call).wait_ready(LONG) as service:
        while not first.arrivals():
            results.append(in_fork(stay)[1])
            wait_until(lambda: len(first.arrivals() + others.arrivals()) == len(results))
        for _ in range(10):  # Each has left by the time that it is refused.
            in_fork(lambda: service.health().state)[1]()
        others.open()
        assert {result() for result in results[:-1]} == {1}
        first.open()
        assert "ulimit -n" in results[-1]()
        assert service.health().last_fault is None
