"""Calls, futures, maps and streams, with their errors, limits and cancelling."""

import asyncio
import concurrent.futures
import dataclasses
import gc
import itertools
import os
import signal
import sys
import threading
import time

import oakum
from recovery.common import raises, start
from service.common import LONG, MIB, kinds, pids, quietly, tidy
from service.models import Gate, OnUnpickle, call, die, echo, lines, tally
from support import isolated
from support.driver import wait_until

on_the_cpu = isolated(on="none")


@on_the_cpu
@tidy
def test_arguments_are_snapshots_and_results_own_their_memory():
    import numpy as np

    with oakum.Service(echo) as service:
        frame, futures = np.zeros(MIB, "u1"), []
        for shade in range(20):  # These queue, since the worker is still loading.
            frame[:] = shade
            futures.append(service.submit(value=frame))
        results = [future.result(LONG) for future in futures]
        assert isinstance(futures[0], concurrent.futures.Future)
        assert futures[0].device == oakum.cpu()
    assert [(result.min(), result.max()) for result in results] == [(shade, shade) for shade in range(20)]
    assert results[0].flags.writeable


@on_the_cpu
@tidy
def test_threads_that_call_submit_and_cancel_each_get_their_own_answers():
    import random

    def caller(seed):
        chance = random.Random(seed)
        for number in range(200):
            value = (seed, number, bytes(chance.choice([0, 50_000])))
            if chance.random() < 0.5:
                assert service(value) == value
                continue
            futures = [service.submit(value) for _ in range(3)]
            chance.choice(futures).cancel()
            assert all(future.cancelled() or future.result(LONG) == value for future in futures)

    with oakum.Service(echo, workers=3) as service:
        threads = [start(caller, seed) for seed in range(6)]
        service.restart(LONG)
        for thread in threads:
            thread.result(LONG)
        wait_until(lambda: (service.health().queued, service.health().running) == (0, 0))


@on_the_cpu
@tidy
def test_a_workers_exception_is_raised_as_itself_with_its_traceback():
    class Picky(Exception):
        def __init__(self, code, *, detail):
            super().__init__(f"code {code}")
            self.detail, self.lock = detail, threading.Lock()

    def deep_inside(make):
        raise make()

    with oakum.Service(call) as service:
        worker = service(os.getpid)
        with raises(FileNotFoundError, "absent") as caught:
            service(open, "/absent")
        assert caught[0].errno == 2
        with raises(Picky, "code 7") as caught:
            service(deep_inside, lambda: Picky(7, detail="kept"))
        assert caught[0].detail == "kept"
        assert "in deep_inside" in str(caught[0].__cause__)
        assert service(os.getpid) == worker


@on_the_cpu
@tidy
def test_what_cannot_travel_fails_its_own_request_at_once(tmp_path):
    gate = Gate(tmp_path)
    with oakum.Service(call, queue_bytes="1 mb") as service:
        running = service.submit(gate.hold, "done")
        (worker,) = gate.await_arrivals()
        with raises(TypeError, "arguments", "lock"):
            service(len, threading.Lock())
        with raises(oakum.TooLarge, "arguments", "queue_bytes"):
            service.submit(len, bytes(2 * MIB))
        gate.open()
        assert running.result(LONG) == "done"
        with raises(TypeError, "result", "lock"):
            service(lambda: threading.Lock())
        with raises(oakum.TooLarge, "result", "queue_bytes"):
            service(bytes, 2 * MIB)
        with raises(ValueError, "on the way in"):
            service(len, OnUnpickle(int, "on the way in"))
        with raises(ValueError, "on the way out"):
            service(OnUnpickle, int, "on the way out")
        assert service(os.getpid) == worker


@on_the_cpu
@tidy
def test_a_full_queue_and_a_spent_wait_raise_busy(tmp_path):
    gate = Gate(tmp_path)
    with oakum.Service(call, queue=3, queue_bytes=MIB) as service:
        futures = [service.submit(gate.hold, 1)]
        gate.await_arrivals()
        for wait in (0, 0.05):
            with raises(oakum.Busy, f"wait={wait} s"):
                service.options(wait=wait)(tally, tmp_path / "late")
        futures.append(service.submit(lambda data: 1, bytes(700_000)))
        with raises(oakum.Busy, "queue_bytes"):
            service.submit(len, bytes(700_000))
        futures += [service.submit(abs, 1) for _ in range(2)]
        with raises(oakum.Busy, "queue=3"):
            service(abs, 1)
        assert (service.health().queued, service.health().running) == (3, 1)
        assert [future.running() for future in futures] == [True, False, False, False]
        gate.open()
        assert [future.result(LONG) for future in futures] == [1] * 4
        assert service.options(wait=0)(abs, -1) == 1
    assert lines(tmp_path / "late") == []


@on_the_cpu
@tidy
def test_no_request_waits_behind_a_slow_one_while_a_worker_is_free(tmp_path):
    slow, quick = Gate(tmp_path, "slow"), Gate(tmp_path, "quick")
    with oakum.Service(call, workers=2) as service:
        held = service.wait_ready(LONG).submit(slow.hold)
        service.submit(quick.hold)
        futures = [service.submit(abs, -number) for number in range(10)]
        quick.open()
        assert [future.result(LONG) for future in futures] == list(range(10))
        assert not held.done()
        slow.open()


@on_the_cpu
@tidy
def test_timeout_counts_running_and_not_queueing():
    quietly()
    with oakum.Service(call, timeout=0.5) as service:
        first = service.options(timeout=None).submit(time.sleep, 0.8)
        assert (service(abs, -1), first.result()) == (1, None)
        with raises(TimeoutError, "timeout=0.5 s"):
            service(die, "hang")


@on_the_cpu
@tidy
def test_cancelling_drops_a_queued_request_and_a_running_one_finishes_unheard(tmp_path):
    gate = Gate(tmp_path)
    with oakum.Service(call) as service:
        running = service.submit(gate.hold, bytes(MIB))
        (worker,) = gate.await_arrivals()
        queued = [service.submit(tally, tmp_path / "log", number) for number in range(4)]
        assert all(future.cancel() for future in (queued[0], queued[2], running))
        assert concurrent.futures.wait([running, queued[0]], timeout=0).not_done == set()
        service.wait_ready()  # The supervisor reads in order, so it has heard.
        gate.open()
        assert service(os.getpid) == worker
        assert lines(tmp_path / "log") == ["1", "3"]


@on_the_cpu
@tidy
def test_ctrl_c_drops_a_queued_call_and_kills_the_worker_of_a_running_one(tmp_path):
    events = quietly()
    gate = Gate(tmp_path)

    def press_ctrl_c_once(condition):
        start(
            lambda: (wait_until(condition), signal.pthread_kill(threading.main_thread().ident, signal.SIGINT))
        )

    with oakum.Service(call) as service:
        other = service.submit(gate.hold, "unharmed")
        (worker,) = gate.await_arrivals()
        press_ctrl_c_once(lambda: service.health().queued)
        with raises(KeyboardInterrupt):
            service(tally, tmp_path / "log")
        os.kill(worker, signal.SIGINT)
        service.wait_ready()
        gate.open()
        assert (other.result(LONG), service(os.getpid), lines(tmp_path / "log")) == ("unharmed", worker, [])

        gate.shut()
        press_ctrl_c_once(lambda: len(gate.arrivals()) == 2)
        with raises(KeyboardInterrupt):
            service(gate.hold)
        assert service(os.getpid) != worker
    assert kinds(events) == [("restart", "interrupted")]


@on_the_cpu
@tidy
def test_ctrl_c_at_any_moment_leaves_the_service_answering():
    import random

    quietly()
    chance = random.Random(1)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    with oakum.Service(echo, standby=2) as service:
        for attempt in range(60):
            assert service(attempt) == attempt
            with raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-5, 4e-4))
                for _ in range(100_000):
                    service(b"lost")
        assert start(service, "last").result(LONG) == "last"
        wait_until(lambda: (service.health().queued, service.health().running) == (0, 0))


@on_the_cpu
@tidy
def test_map_is_lazy_ordered_and_yields_errors_in_place():
    quietly()
    read = []

    def load(device):
        return lambda item: die(item) if item == "abort" else time.sleep(item % 3 / 1000) or 12 // item

    with oakum.Service(load, workers=2, queue=2) as service:
        results = service.map(read.append(number) or number for number in itertools.count(1))
        assert read == []
        assert list(itertools.islice(results, 40)) == [12 // number for number in range(1, 41)]
        assert len(read) < 60
        results.close()

        mixed = list(service.map([1, 0, "abort", threading.Lock(), 4], return_exceptions=True))
        assert list(map(type, mixed)) == [int, ZeroDivisionError, oakum.WorkerDied, TypeError, int]
        results = service.map([1, 0, 2])
        assert next(results) == 12
        with raises(ZeroDivisionError):
            next(results)
        assert list(service.wait_ready(LONG).options(wait=0.5).map([1] * 20)) == [12] * 20
    with raises(oakum.Unavailable, "closed"):
        list(service.map([1], return_exceptions=True))


@on_the_cpu
@tidy
def test_the_callers_memory_is_flat_over_a_long_map():
    with oakum.Service(echo) as service:
        gc.disable()  # So that cycles count too.
        blocks = [sys.getallocatedblocks() for number in service.map(range(5001)) if number in (1000, 5000)]
    assert blocks[1] - blocks[0] < 1000


@on_the_cpu
@tidy
def test_a_stream_is_bounded_and_closing_or_dropping_it_frees_the_worker(tmp_path):
    def count(path, end=None):
        try:
            yield from (tally(path) for _ in itertools.islice(itertools.count(), end))
        finally:
            tally(f"{path}.closed")

    def fail_after_one():
        yield 1
        raise KeyError("later")

    with oakum.Service(call) as service:
        worker = service(os.getpid)
        assert list(service.stream(count, tmp_path / "all", 50)) == list(range(1, 51))
        assert list(service.stream(count, tmp_path / "none", 0)) == []
        with service.stream(count, tmp_path / "endless") as stream:
            assert (next(stream), stream.device) == (1, oakum.cpu())
            behind = service.submit(os.getpid)
            wait_until(lambda: len(lines(tmp_path / "endless")) >= 8)
        assert (behind.result(LONG), list(stream)) == (worker, [])
        assert len(lines(tmp_path / "endless")) <= 1 + 8
        assert lines(tmp_path / "endless.closed") == ["ran"]

        for _ in service.stream(count, tmp_path / "dropped"):
            break
        assert service(os.getpid) == worker

        stream = service.stream(fail_after_one)
        assert next(stream) == 1
        with raises(KeyError, "later"):
            next(stream)
        with raises(TypeError, "needs it to yield"):
            next(service.stream(abs, 1))

        unread = service.stream(count, tmp_path / "unread")
        next(unread)
    with raises(oakum.Unavailable, "closed before the stream's end"):
        list(unread)


@on_the_cpu
@tidy
def test_a_streams_timeout_is_for_each_item_and_a_slow_reader_is_not_its_fault():
    def load(device):
        def slowly(count, pause):
            for number in range(count):
                time.sleep(pause)
                yield number

        return slowly

    with oakum.Service(load, timeout=0.4, warmup=(1, 0)) as service:
        assert list(service.stream(5, 0.1)) == list(range(5))
        stream = service.stream(20, 0)
        time.sleep(0.6)
        assert list(stream) == list(range(20))
        with raises(TypeError, ".stream("):
            service(1, 0)


@on_the_cpu
@tidy
def test_asyncio_awaits_iterates_and_cancels(tmp_path):
    gate = Gate(tmp_path)

    async def main(service):
        assert await asyncio.gather(*(service.acall(abs, -number) for number in range(30))) == list(range(30))
        assert [item async for item in service.astream(iter, range(30))] == list(range(30))
        with raises(RuntimeError, "StopIteration"):
            await service.acall(lambda: next(iter(())))

        running = asyncio.ensure_future(service.acall(gate.hold))
        queued = asyncio.ensure_future(service.acall(tally, tmp_path / "log"))
        await asyncio.to_thread(gate.await_arrivals)
        waiting = asyncio.ensure_future(anext(service.astream(lambda: iter([tally(tmp_path / "log")]))))
        await asyncio.sleep(0)
        queued.cancel()
        waiting.cancel()
        await asyncio.wait([queued, waiting])
        service.wait_ready()
        gate.open()
        await running
        async with service.astream(itertools.count) as stream:
            assert await anext(stream) == 0
        assert await service.acall(lines, tmp_path / "log") == []

    with oakum.Service(call) as service:
        asyncio.run(main(service))


@on_the_cpu
@tidy
def test_methods_share_one_object_and_a_wrong_name_lists_the_right_ones():
    @dataclasses.dataclass
    class Counter:
        total: int = 0

        def add(self, amount):
            self.total += amount
            return self

    with oakum.Service(lambda device: Counter()) as service:
        add = service.method("add")
        assert add(2) == Counter(2)
        assert list(add.options(timeout=LONG).map([3, 4])) == [Counter(5), Counter(9)]
        with raises(AttributeError, "'subtract'", "Its methods are: add"):
            service.method("subtract")(1)
        with raises(TypeError, ".method(name): add"):
            service(1)
        with raises(ValueError, "name of a method"):
            service.method("a b")
        assert len(pids(service)) == 1


@on_the_cpu
@tidy
def test_a_callback_that_would_deadlock_gets_an_error_and_may_submit(tmp_path):
    gate, outcomes = Gate(tmp_path), []

    def callback(_):
        with raises(RuntimeError, "callback"):
            service(abs, 1)
        outcomes.append(service.submit(abs, -2))

    with oakum.Service(call) as service:
        service.submit(gate.hold).add_done_callback(callback)
        gate.open()
        wait_until(lambda: outcomes)
        assert outcomes[0].result(LONG) == 2
