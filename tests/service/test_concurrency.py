"""Several requests in one worker: on threads, and on an event loop."""

import asyncio
import contextvars
import itertools
import os
import signal
import sys
import threading

import pytest

import oakum
from recovery.common import raises, start
from service.common import LONG, pids, quietly, tidy
from service.models import Gate, call, die, lines, outcomes, tally
from serving.common import in_fork, serving
from support import isolated
from support.driver import wait_until

on_the_cpu = isolated(on="none")


@on_the_cpu
@tidy
def test_a_worker_runs_so_many_at_once_and_no_more(tmp_path):
    gate = Gate(tmp_path)
    with serving("--concurrency", 3) as server, oakum.connect(server.path) as client:
        client.wait_ready(LONG)
        futures = [client.submit(gate.hold, number) for number in range(5)]
        assert len(set(gate.await_arrivals(3))) == 1
        health = client.wait_ready(LONG).health()
        assert (health.running, health.queued, len(gate.arrivals())) == (3, 2, 3)
        gate.open()
        assert outcomes(futures) == list(range(5))


@pytest.mark.parametrize("is_async", [False, True])
@isolated(gpus=2)
@tidy
def test_every_thread_has_the_settings_that_load_left(is_async):
    def load(device):
        import numpy as np
        import torch

        from support.driver import current_device

        torch.set_grad_enabled(False)
        torch.set_autocast_enabled("cpu", True)
        torch.set_num_threads(1)
        np.seterr(divide="raise")
        name, barrier = contextvars.ContextVar("name"), threading.Barrier(1 if is_async else 4)
        name.set("load's")

        def run():
            barrier.wait(LONG)
            found = (
                torch.is_grad_enabled(),
                torch.is_autocast_enabled("cpu"),
                torch.get_num_threads(),
                name.get(),
            )
            name.set("a request's")
            return (
                *found,
                np.geterr()["divide"],
                str(oakum.current()),
                current_device(),
            ), threading.get_ident()

        async def run_async():
            return run()

        return run_async if is_async else run

    with oakum.Service(load, devices=["cuda:1"], concurrency=4) as service:
        settings, threads = zip(*outcomes([service.submit() for _ in range(8)]), strict=True)
    assert set(settings) == {(False, True, 1, "load's", "raise", "cuda:1", 1)}
    assert len(set(threads)) == (1 if is_async else 4)


@pytest.mark.parametrize("concurrency", [1, 3])
@on_the_cpu
@tidy
def test_async_handlers_and_generators_share_one_loop(concurrency, tmp_path):
    quietly()

    class Model:
        def __init__(self, device):
            self.barrier = asyncio.Barrier(concurrency)

        async def __call__(self, number):
            if number > 0:
                await self.barrier.wait()
            return 12 // number

        async def count(self):
            try:
                async with asyncio.timeout(None):
                    for number in itertools.count():
                        yield number, id(asyncio.current_task())
            finally:
                await asyncio.sleep(0)
                tally(tmp_path / "closed")

        @oakum.batched
        async def negate(self, numbers):
            return [-number for number in numbers]

        async def leave(self):
            sys.exit(3)

    with oakum.Service(Model, concurrency=concurrency, warmup=(-1,)) as service:
        assert outcomes([service.submit(number) for number in (1, 2, 3)]) == [12, 6, 4]
        with raises(ZeroDivisionError):
            service(0)
        with service.method("count").stream() as stream:
            numbers, tasks = zip(*itertools.islice(stream, 30), strict=True)
        wait_until(lambda: lines(tmp_path / "closed"))
        assert (numbers, len(set(tasks))) == (tuple(range(30)), 1)
        assert list(service.method("negate").map(range(50))) == list(range(0, -50, -1))
        with raises(TypeError, "yields its results"):
            service.method("count")()
        with raises(oakum.WorkerDied, "status 3"):
            service.method("leave")()


@on_the_cpu
@tidy
def test_streams_run_side_by_side_and_a_call_fits_in_beside_them():
    with oakum.Service(call, concurrency=3) as service:
        with service.stream(itertools.count) as first, service.stream(itertools.count, 100) as second:
            sums = [service(sum, pair) for pair in itertools.islice(zip(first, second, strict=True), 40)]
            assert sums == list(range(100, 180, 2))
            with service.stream(itertools.count) as third, raises(RuntimeError, "would wait for ever"):
                service(abs, next(third))
        assert service(abs, -1) == 1


@isolated
@tidy
def test_a_stream_that_has_yielded_is_told_that_it_may_be_innocent_and_other_requests_run_again(tmp_path):
    quietly()
    gate = Gate(tmp_path)
    with oakum.Service(call, concurrency=4) as service, service.stream(itertools.count) as stream:
        assert next(stream) == 0
        held = service.submit(gate.hold, "answered")
        gate.await_arrivals()
        guilty = service.submit(die, "fault")
        with raises(oakum.ContextLost, "may be innocent", "already yielded"):
            list(stream)
        gate.open()
        assert (held.result(LONG), "was not run again" in str(guilty.exception(LONG))) == ("answered", True)
        assert "innocent" not in str(guilty.exception())
        assert service.health().faults == 2


@on_the_cpu
@tidy
def test_ctrl_c_spares_a_worker_that_has_other_requests(tmp_path):
    gate = Gate(tmp_path)
    with oakum.Service(call, concurrency=2) as service:
        other = service.submit(gate.hold, "unharmed")
        main = threading.main_thread().ident
        start(lambda: (gate.await_arrivals(2), signal.pthread_kill(main, signal.SIGINT)))
        with raises(KeyboardInterrupt):
            service(gate.hold)
        service.wait_ready(LONG)
        gate.open()
        assert (other.result(LONG), set(gate.arrivals())) == ("unharmed", set(pids(service)))


@on_the_cpu
@tidy
def test_unfinished_lines_of_output_go_each_to_their_own_client():
    import contextlib
    import io

    def load(device):
        barrier = threading.Barrier(2)

        def run(word):
            for _ in range(3):
                print(word, end=" ")
                barrier.wait(LONG)
            print("end")

        return run

    def client(word):
        with contextlib.redirect_stdout(io.StringIO()) as output:
            service(word)
        return output.getvalue()

    with oakum.Service(load, concurrency=2) as service:
        _, forked = in_fork(lambda: client("theirs"))
        assert (client("mine"), forked()) == ("mine mine mine end\n", "theirs theirs theirs end\n")


@on_the_cpu
@tidy
def test_slots_bound_batches_and_a_worker_with_threads_exits_in_good_order(tmp_path):
    gate = Gate(tmp_path)

    class Model:
        def __init__(self, device):
            import atexit

            atexit.register(tally, tmp_path / "exits")

        free = oakum.batched(staticmethod(lambda items: gate.hold(items)), max_size=2)
        capped = oakum.guard(free, cpu_slots=1)

    with oakum.Service(Model, concurrency=4) as service:
        futures = [service.method("capped").submit(number) for number in range(6)]
        gate.await_arrivals()
        futures += [service.method("free").submit(number) for number in range(6, 12)]
        assert len(gate.await_arrivals(4)) == 4
        gate.open()
        assert outcomes(futures) == list(range(12))
    assert lines(tmp_path / "exits") == ["ran"]


@on_the_cpu
@tidy
def test_two_suspect_streams_can_be_read_in_step(tmp_path):
    quietly()
    gate = Gate(tmp_path)

    def count():
        gate.hold()
        yield from range(30)

    with oakum.Service(call, concurrency=4) as service:
        streams = [service.stream(count) for _ in range(2)]
        os.kill(gate.await_arrivals(2)[0], signal.SIGKILL)
        wait_until(lambda: service.health().isolations)
        gate.open()
        assert list(zip(*streams, strict=True)) == [(number, number) for number in range(30)]
