"""Calling a served model, and living through the ends of its workers and its server."""

import asyncio
import itertools
import json
import os
import pickle
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import oakum
from recovery.common import raises
from service import models
from service.common import LONG, family, pids, quietly, reap_orphans, tidy
from serving.common import in_fork, serving, socket_path
from support import isolated
from support.driver import wait_until


def counting_to(count):
    return lambda: (number for number in range(count))


@isolated(on="none")
@tidy
def test_a_client_calls_in_every_way_and_keeps_the_servers_settings():
    import numpy

    quietly()
    flags = "--timeout", " 1000 MS", "--queue-bytes", "4 mib"
    with serving(*flags) as server, oakum.connect(f" unix:{server.path} ").wait_ready(LONG) as call:
        frame = numpy.arange(1 << 18)
        assert numpy.array_equal(call(numpy.negative, frame), -frame)
        future = call.submit(os.getpid)
        assert (future.result(LONG), future.device) == (*pids(call), oakum.cpu())
        assert asyncio.run(call.acall(abs, -2)) == 2
        assert list(call.map(map(lambda n: lambda: n * n, range(30)))) == [n * n for n in range(30)]
        assert list(call.stream(counting_to(30))) == list(range(30))
        with raises(ZeroDivisionError):
            call(divmod, 1, 0)
        with raises(oakum.TooLarge, "queue_bytes"):
            call(len, bytes(5 << 20))
        assert call.options(timeout=None)(time.sleep, 1.1) is None
        with raises(oakum.DeadlineExceeded, "timeout=1 s"):
            call(models.die, "hang")
        with pickle.loads(pickle.dumps(call)) as twin:
            assert twin(abs, -3) == 3
        wait_until(lambda: call.health().completed == 36)
        assert (call.health().failed, call.health().last_fault.kind) == (2, "deadline_exceeded")
    with raises(oakum.Unavailable, "has been closed"):
        call(abs, 1)


@isolated(gpus=1)
def test_forked_clients_share_one_worker_and_a_fault_costs_only_its_request():
    quietly()
    with serving("--standby", 1) as server, oakum.connect(server.path) as call:
        before = call.wait_ready(LONG)(models.whereabouts)
        children = [in_fork(lambda: call(models.whereabouts))[1] for _ in range(3)]
        assert [tuple(result()) for result in children] == [before] * 3
        assert before[1] == "cuda:0"

        with oakum.connect(server.path) as other:
            gate = models.Gate(server.folder)
            guilty = other.submit(lambda: gate.hold() or models.die("fault"))
            gate.await_arrivals()
            innocent = [call.submit(abs, -number) for number in range(5)]
            wait_until(lambda: (call.health().queued, call.health().running) == (5, 1))
            gate.open()
            assert isinstance(guilty.exception(LONG), oakum.ContextLost)
            assert [future.result(LONG) for future in innocent] == list(range(5))


@isolated(gpus=1)
def test_a_request_neither_outstays_its_wait_nor_misses_a_free_worker_behind_other_clients():
    quietly()
    with (
        serving("--workers", 2) as server,
        oakum.connect(server.path).wait_ready(LONG) as first,
        oakum.connect(server.path).wait_ready(LONG) as second,
        ThreadPoolExecutor(1) as thread,
    ):
        ways = {"future": second.submit, "blocking": lambda function: thread.submit(second, function)}
        for way, freed in itertools.product(ways, range(2)):  # Whichever worker has been sent the request.
            gates = [models.Gate(server.folder, f"{way}-{freed}-{number}") for number in range(2)]
            held = [first.submit(gate.hold) for gate in gates]
            (worker,) = [gate.await_arrivals() for gate in gates][freed]
            with raises(oakum.Busy, "wait=0.05 s"):
                second.options(wait=0.05)(os.getpid)
            waiting = ways[way](os.getpid)
            wait_until(lambda: (health := second.health()).running + health.queued >= 3)
            gates[freed].open()
            assert waiting.result(LONG) == worker
            assert {second(os.getpid) for _ in range(5)} == {worker}
            gates[1 - freed].open()
            assert [future.result(LONG) for future in held] == [None, None]


@isolated(gpus=1)
def test_a_gpu_that_is_busy_with_another_client_overflows_to_the_cpu():
    quietly()
    with (
        serving("--fallback", "Busy") as server,
        oakum.connect(server.path).wait_ready(LONG) as first,
        oakum.connect(server.path) as second,
    ):
        assert second(models.whereabouts)[1] == "cuda:0"
        gate = models.Gate(server.folder)
        first.submit(gate.hold)
        gate.await_arrivals()
        assert second.submit(models.whereabouts).result(LONG)[1] == "cpu"
        assert second.health().fallbacks == 1
        gate.open()


@isolated(on="none")
@tidy
def test_a_client_is_unavailable_between_servers_and_goes_on_with_the_next():
    quietly()
    with socket_path() as path, oakum.connect(path) as call:
        view = call.options(timeout=LONG)
        with raises(oakum.DeadlineExceeded, "Nothing was serving"):
            call.wait_ready(0.01)
        for ending in (signal.SIGKILL, signal.SIGTERM):
            with raises(oakum.Unavailable, "Nothing is serving", path):
                view(abs, -1)
            assert (call.health().state, call.health().last_fault.kind) == ("closed", "unreachable")
            with serving(path=path) as server:
                call.wait_ready(LONG)
                gate = models.Gate(server.folder, ending.name)
                running, *queued = [view.submit(gate.hold, number) for number in range(4)]
                gate.await_arrivals()
                server.send_signal(ending)
                if ending == signal.SIGKILL:
                    assert isinstance(running.exception(LONG), oakum.WorkerDied)
                    assert {type(future.exception(LONG)) for future in queued} == {oakum.Unavailable}
                    assert os.path.exists(path)  # Stale, for the next server to replace.
                else:
                    wait_until(lambda: not call.health().ok and not os.path.exists(path))
                    with raises(oakum.Unavailable):
                        view(abs, -1)
                    assert server.poll() is None
                    gate.open()
                    assert [future.result(LONG) for future in (running, *queued)] == [0, 1, 2, 3]
                    assert server.wait(LONG) == 0
            wait_until(lambda: reap_orphans() or not family())


@isolated(on="none")
def test_a_drain_ends_at_its_timeout_or_at_a_second_signal():
    quietly()
    for flags in (["--drain-timeout", "50ms"], ["--drain-timeout", "none"]):
        with serving(*flags) as server, oakum.connect(server.path).wait_ready(LONG) as call:
            gate = models.Gate(server.folder)
            endless = call.submit(gate.hold)
            (worker,) = gate.await_arrivals()
            server.terminate()
            if "none" in flags:
                wait_until(lambda: "Draining" in server.log())
                server.send_signal(signal.SIGINT)
            assert server.wait(LONG) == 0
            assert isinstance(endless.exception(LONG), oakum.WorkerDied)
            assert not os.path.exists(f"/proc/{worker}")


@isolated(on="none")
def test_clients_keep_their_requests_through_sighup_and_a_lost_supervisor():
    quietly()
    with socket_path() as path, oakum.connect(path) as call:
        with serving("--record", f"{path}.json", path=path) as server:
            first = call.wait_ready(LONG)(os.getpid)
            server.send_signal(signal.SIGHUP)
            wait_until(lambda: call(os.getpid) != first)

            gate = models.Gate(server.folder)
            running, queued = call.submit(gate.hold), call.submit(abs, -1)
            gate.await_arrivals()
            (supervisor,) = [pid for pid, name in family(server.pid).items() if name == "oakum-super"]
            os.kill(supervisor, signal.SIGKILL)
            assert isinstance(running.exception(LONG), oakum.WorkerDied)
            assert queued.result(LONG) == 1
            health = call.health()
        with open(f"{path}.json") as file:
            records = json.load(file)
    requests = [record["args"]["outcome"] for record in records if record["ph"] == "b"]
    assert (requests.count("ok"), requests.count("WorkerDied")) == (health.completed, 1)
    assert [record["name"] for record in records].count("restart: supervisor_died") == 1
