"""Every request ends, and one caller's trouble is its own."""

import asyncio
import gc
import itertools
import multiprocessing
import os
import random
import resource
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

import oakum
from oakum.service import logs
from oakum.service.client import reader
from recovery.common import raises, start
from service.common import LONG, MIB, family, kinds, named, pids, quietly, reap_orphans, tidy
from service.models import Gate, OnUnpickle, call, echo, oakum_testing
from serving.common import in_fork
from support import isolated
from support.driver import wait_until

on_the_cpu = isolated(on="none")


@pytest.mark.parametrize("way", ["call", "future", "stream", "map", "thread", "task"])
@on_the_cpu
@tidy
def test_waiting_for_the_worker_that_ones_own_stream_holds_raises(way):
    ask = {
        "future": lambda: service.submit(abs, -1).result(),
        "stream": lambda: next(service.stream(iter, [1])),
        "map": lambda: list(service.map([os.getpid])),
    }.get(way, lambda: service(abs, -1))

    def loop():
        with service.stream(itertools.count) as items, raises(RuntimeError, "wait for ever"):
            for _ in (item for item in items):
                ask()

    async def loop_in_a_task():
        async with service.astream(itertools.count) as items:
            with raises(RuntimeError, "wait for ever"):
                async for _ in items:
                    await service.acall(abs, -1)

    with oakum.Service(call) as service:
        {"thread": lambda: start(loop).result(LONG), "task": lambda: asyncio.run(loop_in_a_task())}.get(
            way, loop
        )()
        assert service(abs, -1) == 1


@on_the_cpu
@tidy
def test_a_call_beside_a_stream_that_can_go_on_is_no_deadlock():
    with oakum.Service(call, workers=2) as service, service.stream(iter, range(20)) as items:
        assert [service(abs, -item) for item in items] == list(range(20))
    with oakum.Service(call) as service, ThreadPoolExecutor(1) as pool:
        # As a web framework does it: a pool's thread reads one item, and goes on to other work.
        items = pool.submit(service.stream, iter, range(20)).result(LONG)
        pool.submit(lambda: next(items)).result(LONG)
        other = pool.submit(service, abs, -1)
        with raises(TimeoutError):
            other.result(0.5)
        assert (list(items), other.result(LONG)) == (list(range(1, 20)), 1)


@on_the_cpu
@tidy
def test_a_reader_that_stops_is_cut_off_only_when_others_are_waiting():
    with oakum.Service(call, timeout=0.3) as service, service.stream(itertools.count) as stream:
        worker = pids(service.wait_ready(LONG))
        wait_until(lambda: (service.health().oldest_running or 0) > 0.9)
        assert list(itertools.islice(stream, 20)) == list(range(20))
        waiting = service.submit(abs, -1)
        for _ in range(8):  # Slow, but each item within the timeout.
            time.sleep(0.1)
            next(stream)
        assert (waiting.done(), waiting.result(LONG), pids(service)) == (False, 1, worker)
        with raises(oakum.DeadlineExceeded, "had not been read"):
            list(stream)


@pytest.mark.parametrize("timeout", [None, LONG])
@on_the_cpu
@tidy
def test_close_waits_for_a_slow_reader(timeout):
    def read():
        with service.stream(iter, range(30)) as items:
            first = next(items)
            began.set()
            time.sleep(1.5)
            return [first, *items]

    service, began = oakum.Service(call), threading.Event()
    reading = start(read)
    assert began.wait(LONG)
    service.close(timeout)
    assert reading.result(LONG) == list(range(30))


@on_the_cpu
@tidy
def test_a_stuck_supervisor_shows_in_health_is_replaced_and_cannot_hold_up_close(tmp_path):
    events, gate = quietly(), Gate(tmp_path)
    reader.STUCK_SECONDS = 3
    service = oakum.Service(call, timeout=LONG)
    running = service.submit(gate.hold)
    gate.await_arrivals()
    os.kill(named("oakum-super"), signal.SIGSTOP)
    queued = service.submit(abs, -1)
    wait_until(lambda: not service.health().ok)
    with raises(oakum.WorkerDied, "was stuck"):
        running.result(LONG)
    assert (queued.result(LONG), kinds(events)) == (1, [("restart", "supervisor_died")])

    reader.STUCK_SECONDS = 600
    os.kill(named("oakum-super"), signal.SIGSTOP)
    unanswered = service.submit(abs, -1)
    service.close(0.1)
    assert isinstance(unanswered.exception(0), oakum.Unavailable)
    wait_until(lambda: reap_orphans() or not family())


@on_the_cpu
@tidy
def test_a_stuck_template_does_not_block_the_next_worker():
    events = quietly()
    with oakum.Service(call) as service:
        (worker,) = pids(service.wait_ready(LONG))
        os.kill(named("oakum-template"), signal.SIGSTOP)
        os.kill(worker, signal.SIGKILL)
        assert service.submit(abs, -1).result(LONG) == 1
    assert kinds(events) == [("restart", "worker_died"), ("restart", "template_died")]


@isolated
@tidy
def test_a_context_that_dies_in_another_thread_is_noticed():
    quietly()

    def kill_context():
        from oakum.testing import simulator

        with oakum.gpu(0):
            simulator.kill_context()

    def wait_for_a_helper():
        threading.Thread(target=kill_context).start()
        threading.Event().wait()

    with oakum.Service(call) as service:
        assert isinstance(service.submit(wait_for_a_helper).exception(LONG), oakum.ContextLost)
        service(lambda: threading.Timer(0.05, kill_context).start())
        wait_until(lambda: service.health().faults == 2)
        assert (service(abs, -1), service.health().failed) == (1, 1)


@isolated
@tidy
def test_a_service_that_met_a_full_card_serves_once_it_has_emptied():
    quietly()
    with oakum_testing().hog(leave="16MiB"):
        service = oakum.Service(lambda device: oakum.allocate("64MiB").__sizeof__)
        with raises(oakum.Unavailable, "3 times"):
            service.wait_ready(LONG)
    with service:
        wait_until(lambda: service.health().state == "ready")
    oakum.gpu(0).reset()


@on_the_cpu
@tidy
def test_ctrl_c_while_a_stream_is_opened_strands_no_worker():
    quietly()
    chance, kept = random.Random(2), []
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    sys.unraisablehook = lambda _: None  # A finalizer may swallow one.
    with oakum.Service(call) as service:
        for number in range(300):
            try:
                signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-6, 2e-4))
                stream = service.stream(itertools.count)
                signal.setitimer(signal.ITIMER_REAL, 0)
                time.sleep(0)
            except KeyboardInterrupt as error:
                kept.append(error)  # As a notebook keeps the last traceback.
            stream = None  # noqa: F841
            assert service.submit(abs, -number).result(LONG) == number
    assert kept


@on_the_cpu
@tidy
def test_a_result_that_is_slow_to_unpickle_holds_up_no_other(tmp_path):
    gate = Gate(tmp_path)
    with oakum.Service(call) as service:
        slow = service.submit(lambda: OnUnpickle(gate.hold, "slow"))
        gate.await_arrivals()
        assert (service(abs, -1), service.submit(abs, -2).result(LONG), slow.done()) == (1, 2, False)
        gate.open()
        assert slow.result(LONG) == "slow"


def set_limit(kind, size):
    resource.setrlimit(kind, (size, resource.getrlimit(kind)[1]))


def lower(flag):
    if flag == "-v":
        with open("/proc/self/statm") as sizes:
            set_limit(resource.RLIMIT_AS, int(sizes.read().split()[0]) * resource.getpagesize() + 100 * MIB)
    elif flag == "-f":
        set_limit(resource.RLIMIT_FSIZE, MIB)
    else:
        os.close(lowest := os.dup(0))
        set_limit(resource.RLIMIT_NOFILE, lowest)


@pytest.mark.parametrize("where", ["caller", "worker"])
@pytest.mark.parametrize("flag", ["-v", "-f", "-n"])
@on_the_cpu
def test_a_request_that_meets_a_limit_of_a_process_fails_alone_and_names_it(flag, where):
    import numpy

    def large():
        return numpy.broadcast_to(numpy.uint8(1), 200 * MIB)

    with oakum.Service(call) as service:
        worker = service(lambda: large().size and os.getpid())
        assert service.submit(abs, -1).result(LONG) == 1
        with raises(ZeroDivisionError):  # So that what an error imports is there.
            service(divmod, 1, 0)
        lower(flag) if where == "caller" else service(lower, flag)
        # A limit on a file's size holds only the process that writes it.
        for request in [(len, large())] * (flag != "-f" or where == "caller") + [(large,)] * (
            flag != "-f" or where == "worker"
        ):
            with raises(oakum.OakumError, f"ulimit {flag}"):
                service(*request)
        assert service(os.getpid) == worker


@on_the_cpu
@tidy
def test_a_forked_child_of_a_request_keeps_that_requests_array(tmp_path):
    import numpy

    gate = Gate(tmp_path)

    def save_later(array):
        def save():
            gate.hold()
            (tmp_path / str(os.getpid())).write_text(
                str({array.min(), array.max()} == {array[0]} and array[0])
            )

        (child := multiprocessing.get_context("fork").Process(target=save)).start()
        return child.pid

    def terminate_a_child():
        (child := multiprocessing.get_context("fork").Process(target=time.sleep, args=[LONG])).start()
        child.terminate(), child.join()
        return child.exitcode

    with oakum.Service(call) as service:
        children = [service(save_later, numpy.full(MIB, number)) for number in range(1, 5)]
        gate.open()
        assert service(terminate_a_child) == -signal.SIGTERM
    assert [(tmp_path / str(child)).read_text() for child in children] == list("1234")


def shared_bytes():
    import psutil

    files = {}
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        for entry in os.scandir(f"/proc/{process.pid}/fd"):
            if os.path.exists(entry) and "oakum-" in os.readlink(entry) and (status := os.stat(entry)):
                files[status.st_ino] = status.st_blocks * 512
    return sum(files.values())


@on_the_cpu
@tidy
def test_shared_memory_that_nobody_holds_goes_back_under_traffic():
    with oakum.Service(echo) as service:
        futures = [service.submit(bytes(8 * MIB)) for _ in range(8)]
        futures[-1].cancel()
        assert in_fork(lambda: os._exit(not service.submit(bytes(16 * MIB))))[1]() is None
        assert [len(future.result(LONG)) for future in futures[:-1]] == [8 * MIB] * 7
        assert shared_bytes() > 16 * MIB
        wait_until(lambda: service(bytes(100_000)) and shared_bytes() < 4 * MIB)


@on_the_cpu
@tidy
def test_the_queue_and_the_slots_bound_all_clients_together(tmp_path):
    gate = Gate(tmp_path)

    def in_child():
        accepted = [service.submit(abs, -1) for _ in range(2)]
        with raises(oakum.Busy, "queue=4"):
            service.submit(abs, -1)
        health = service.health()
        gate.open()
        return [future.result(LONG) for future in accepted], health.queued, health.running

    with oakum.Service(call, workers=2, cpu_slots=1, queue=4) as service:
        flood = [service.wait_ready(LONG).submit(gate.hold, 0) for _ in range(5)]
        gate.await_arrivals()
        assert in_fork(in_child)[1]() == [[1, 1], 4, 1]
        assert [type(future.exception(LONG)) for future in flood] == [type(None)] * 3 + [oakum.Busy] * 2
        assert list(service.map([os.getpid] * 50, return_exceptions=True)).count(None) == 0


@isolated
@tidy
def test_slots_are_shared_between_methods_and_refused_where_they_cannot_be(tmp_path):
    gate, slots = Gate(tmp_path), oakum.Slots(1)

    class Model:
        def plain(self):
            return "plain"

        @oakum.guard(slots=slots)
        def hold(self):
            gate.hold()

        @oakum.guard(slots=slots)
        def sibling(self):
            return "sibling"

    with oakum.Service(lambda device: Model(), workers=2, slots=slots) as service:
        service.wait_ready(LONG).method("hold").submit()
        for method in ("sibling", "plain"):
            with raises(oakum.Busy):
                service.method(method).options(wait=0)()
        for use in (lambda: oakum.Service(call, slots=slots), slots.__enter__, Model().sibling):
            with raises(ValueError, "cannot be shared", "slots"):
                use()
        gate.open()
    assert Model().sibling() == "sibling"


@on_the_cpu
@tidy
def test_one_callers_short_timeout_does_not_cost_another_its_worker():
    events = quietly()
    with oakum.Service(call) as service:
        worker = service.options(timeout=0.5)(os.getpid)
        os.kill(worker, signal.SIGSTOP)
        patient = service.submit(os.getpid)
        wait_until(lambda: (service.health().oldest_running or 0) > 4)
        os.kill(worker, signal.SIGCONT)
        assert (patient.result(LONG), events) == (worker, [])


@on_the_cpu
@tidy
def test_a_signal_handler_may_call_again_and_again_while_a_call_waits(tmp_path):
    gate, answers = Gate(tmp_path), []

    def handler(*_):
        answers.extend(service(abs, -number) for number in range(3))
        gate.open()

    with oakum.Service(call, workers=2).wait_ready(LONG) as service:
        signal.signal(signal.SIGUSR1, handler)
        start(lambda: gate.await_arrivals() and os.kill(os.getpid(), signal.SIGUSR1))
        assert (service(gate.hold, "done"), answers) == ("done", [0, 1, 2])


@isolated
@tidy
def test_a_reload_that_needs_the_room_of_ones_own_stream_raises_and_then_goes_on():
    with oakum.Service(call, limit="64MiB", standby=1) as service:
        with service.stream(itertools.count) as numbers:
            next(numbers)
            service.restart()
            with raises(RuntimeError, "would wait for ever"):
                service.reload()
        assert service.wait_ready(LONG).health().version == 2


@on_the_cpu
@tidy
def test_ctrl_c_in_submit_leaks_no_shared_memory():
    import numpy

    armed, chance, array, interrupts = False, random.Random(0), numpy.ones(10_000), 0

    def interrupt(*_):
        if armed:
            raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, interrupt)
    with oakum.Service(lambda device: len).wait_ready(LONG) as service:
        service(array)  # Opens the arena. Ctrl-C just after any call that opens a file loses its descriptor.
        while interrupts < 500:
            try:
                armed = True
                signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-6, 2e-4))
                service.submit(array)
                armed = False
            except KeyboardInterrupt:
                armed, interrupts = False, interrupts + 1
            assert service.submit("four").result(LONG) == 4
        gc.collect()
        wait_until(lambda: service._handle.session.outbox.lent_bytes == 0)


@on_the_cpu
@tidy
def test_ctrl_c_just_after_the_arguments_are_packed_frees_them_with_no_garbage_collection():
    gc.disable()
    with oakum.Service(lambda device: len).wait_ready(LONG) as service:
        outbox = service._handle.session.outbox
        interrupted = mock.patch.object(logs.Levels, "lowered", side_effect=KeyboardInterrupt)
        with interrupted, pytest.raises(KeyboardInterrupt):
            service.submit(bytes(1 << 20))
        wait_until(lambda: outbox.lent_bytes == 0)
