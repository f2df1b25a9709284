"""Loading and failing to, preloading, sleeping, restarting and closing."""

import dataclasses
import itertools
import json
import os
import signal
import sys
import threading

import pytest

import oakum
from recovery.common import raises, start
from service.common import LONG, MIB, family, free_memory, kinds, on_the_card, pids, quietly, tidy
from service.models import Gate, call, die, echo, gpu_array, lines, tally, whereabouts
from support import isolated
from support.driver import wait_until


@isolated
@tidy
def test_construction_returns_at_once_and_the_caller_never_starts_cuda(tmp_path):
    gate = Gate(tmp_path)
    with oakum.Service(lambda device: gate.hold(call(device)), workers=2, standby=1) as service:
        future = service.submit(whereabouts)
        gate.await_arrivals(3)
        assert (service.health().state, service.health().ok, service.health().queued) == (
            "starting",
            False,
            1,
        )
        with raises(oakum.DeadlineExceeded, "not ready after 0.01 s"):
            service.wait_ready(0.01)
        gate.open()
        assert (future.result(LONG)[1], future.device) == ("cuda:0", oakum.gpu(0))
        health = json.loads(json.dumps(dataclasses.asdict(service.wait_ready(LONG).health())))
        assert sorted(worker["role"] for worker in health["workers"]) == ["active", "active", "standby"]
        assert (health["state"], health["ok"], health["completed"]) == ("ready", True, 1)
        assert len(pids(service)) == 3
    assert (service.health().state, service.health().workers) == ("closed", ())
    assert not oakum._native.driver_started()


@pytest.mark.parametrize(
    ("how", "words"),
    [
        ("raise", "KeyError: 'no such model'"),
        ("segfault", "SIGSEGV"),
        ("hang", "load_timeout=0.7 s"),
        ("fault", "ILLEGAL_ADDRESS"),
    ],
)
@isolated
@tidy
def test_a_load_that_keeps_failing_gives_unavailable_until_a_restart_works(how, words, tmp_path):
    events = quietly()

    def load(device):
        if not (tmp_path / "mended").exists():
            tally(tmp_path / "attempts")
            return {}["no such model"] if how == "raise" else die(how)
        return abs

    with oakum.Service(load, load_timeout=0.7 if how == "hang" else LONG) as service:
        queued = service.submit(1)
        for attempt in (lambda: service.wait_ready(LONG), lambda: queued.result(LONG), lambda: service(1)):
            with raises(oakum.Unavailable, "cuda:0", "3 times", words) as caught:
                attempt()
        assert how != "raise" or isinstance(caught[0].__cause__, KeyError)
        assert (service.health().state, service.health().ok) == ("failed", False)
        failures = [event for event in events if event.reason == "load_failed"]
        assert [event.kind for event in failures] == ["retry"] * 3 + ["outage"]
        assert how == "hang" or len(lines(tmp_path / "attempts")) == 3
        assert failures[2].time - failures[1].time >= 0.2

        (tmp_path / "mended").touch()
        assert how == "hang" or service.restart(LONG)(-1) == 1


@pytest.mark.parametrize("fallback", [True, False])
@isolated
@tidy
def test_a_gpu_that_stops_loading_is_left_and_returned_to(fallback, tmp_path):
    events = quietly()
    broken = tmp_path / "broken"

    def load(device):
        if device.type == "cuda" and broken.exists():
            raise OSError("The GPU has fallen off the bus.")
        return call(device)

    with oakum.Service(load, fallback="context_lost" if fallback else ()) as service:
        service.wait_ready(LONG)
        broken.touch()
        with raises(oakum.ContextLost):
            service(die, "fault")
        if fallback:
            assert service(whereabouts)[1] == "cpu"
            assert ("fallback", "unavailable") in kinds(events)
        else:
            with raises(oakum.Unavailable, "fallen off the bus"):
                service(whereabouts)
        assert (service.health().state, service.health().ok) == (
            "degraded" if fallback else "failed",
            fallback,
        )
        broken.unlink()
        wait_until(lambda: service.health().state == "ready")
        assert service(whereabouts)[1] == "cuda:0"
        assert ("recovery", "loaded") in kinds(events)


@isolated
@tidy
def test_an_idle_service_leaves_the_card_and_wakes_with_its_weights(tmp_path):
    events = quietly()
    empty = free_memory()

    def load(device):
        weights = oakum.shared_weights(lambda: tally(tmp_path / "builds") and gpu_array(device, 8 * MIB))

        def read():
            from support import driver

            return driver.read(weights.data.ptr + MIB, 4)

        return read

    with oakum.Service(load, standby=1, idle=0.2) as service:
        for _ in range(2):
            assert service() == b"@@@@"
            wait_until(lambda: service.health().state == "asleep")
            assert (free_memory(), on_the_card(), service.health().ok) == (empty, [], True)
            assert sorted(family().values()) == ["oakum-super", "oakum-template", *["oakum-worker"] * 2]
        assert len(pids(service.wait_ready(LONG))) in (0, 2)
    assert lines(tmp_path / "builds") == ["ran"]
    assert [event.kind for event in events if event.name != "pool"][:4] == ["sleep", "wake", "sleep", "wake"]


@isolated(gpus=2)
@tidy
def test_a_quick_gpu_does_not_fall_asleep_while_a_caller_waits_for_a_slow_one():
    import time

    quietly()
    with oakum.Service(
        lambda device: time.sleep(device.index * 0.3) or abs, devices="all", idle=0.01
    ) as service:
        assert service.restart(10)(-1) == 1


@isolated(on="none")
@tidy
def test_requests_that_race_the_idle_timer_each_run_once(tmp_path):
    import time

    events = quietly()
    with oakum.Service(call, idle=0.01) as service:
        for number in range(1, 41):
            assert service(tally, tmp_path / "log") == number
            time.sleep(number / 2000)
        wait_until(lambda: service.health().state == "asleep")
        assert service(time.sleep, 0.1) is None
    assert {event.kind for event in events} == {"sleep", "wake"}


@isolated
@tidy
def test_restart_replaces_every_worker_and_loses_no_request(tmp_path):
    quietly()
    gate = Gate(tmp_path)
    with oakum.Service(call, standby=1) as service:
        old = pids(service.wait_ready(LONG))
        running = service.submit(gate.hold, "finished")
        gate.await_arrivals()
        queued = [service.submit(tally, tmp_path / "log") for _ in range(5)]
        restart = start(service.restart)
        wait_until(lambda: not set(old) & set(pids(service)))
        assert service.health().ok
        gate.open()
        restart.result(LONG)
        assert (running.result(LONG), [future.result(LONG) for future in queued]) == (
            "finished",
            [1, 2, 3, 4, 5],
        )
        assert len({*old, *pids(service)}) == 4

        with service.stream(itertools.count) as stream:
            assert next(stream) == 0
            service.restart(LONG)
            assert list(itertools.islice(stream, 30)) == list(range(1, 31))


@isolated(on="none")
@tidy
def test_close_drains_and_a_timeout_cuts_that_short(tmp_path):
    service = oakum.Service(call)
    futures = [service.submit(tally, tmp_path / "log") for _ in range(20)]
    service.close()
    assert ([future.result(0) for future in futures], family()) == (list(range(1, 21)), {})
    service.close()
    for attempt in (lambda: service(abs, 1), service.wait_ready, service.restart):
        with raises(oakum.Unavailable, "closed"):
            attempt()

    gate = Gate(tmp_path)
    service = oakum.Service(call).wait_ready(LONG)
    futures = [start(service, gate.hold)]
    gate.await_arrivals()
    futures += [service.submit(abs, 1) for _ in range(3)]
    service.close(timeout=0.05)
    assert family() == {}
    for future in futures:
        with raises(oakum.Unavailable, "closed before"):
            future.result(LONG)


@isolated(on="none")
@tidy
def test_a_signal_handler_may_close_the_service_during_a_call():
    def call_home(caller):
        import time

        os.kill(caller, signal.SIGTERM)
        time.sleep(0.1)
        return "finished"

    service = oakum.Service(call).wait_ready(LONG)
    signal.signal(signal.SIGTERM, lambda *_: service.close())
    assert service(call_home, os.getpid()) == "finished"
    assert service.health().state == "closed"


@isolated
@tidy
def test_a_dropped_service_finishes_its_requests_and_closes_once_no_view_is_left():
    view = oakum.Service(echo).options(timeout=LONG)
    assert view(1) == 1
    futures = [view.submit(number) for number in range(50)]
    del view
    assert [future.result(LONG) for future in futures] == list(range(50))
    wait_until(lambda: not family())


@isolated
@tidy
def test_a_module_that_is_unfit_to_fork_with_is_left_to_each_worker(tmp_path):
    events = quietly()
    note = "import os\nIMPORTED_BY = os.getpid()\n"
    bodies = {
        "harmless": "",
        "crashes": "if open('/proc/self/comm').read().startswith('oakum-template'): os._exit(9)",
        "starts_cuda": "import oakum\nheld = oakum.allocate(512, 'cuda')",
        "starts_threads": "import threading, time\nthreading.Thread(target=time.sleep, args=[600]).start()",
    }
    for name, body in bodies.items():
        (tmp_path / f"{name}.py").write_text(note + body)
    sys.path.append(str(tmp_path))
    with oakum.Service(call, preload=" harmless,crashes, starts_cuda,starts_threads") as service:
        own = service(
            lambda names: [os.getpid() == sys.modules[name].IMPORTED_BY for name in names], [*bodies]
        )
        assert own == [False, True, True, True]
    assert [event.details["module"] for event in events] == ["crashes", "starts_cuda", "starts_threads"]

    with (
        oakum.Service(call, preload=["no_such_module"]) as service,
        raises(oakum.Unavailable, "no_such_module"),
    ):
        service.wait_ready(LONG)


@isolated(on="none")
@tidy
def test_the_template_learns_the_frameworks_and_workers_draw_their_own_numbers():
    quietly()

    def load(device):
        was_imported = "numpy.random" in sys.modules
        random = __import__("numpy.random").random
        return lambda: (was_imported, random.random())

    with oakum.Service(load) as service:
        answers = [service(), service.restart()(), service.restart()()]
    assert [was_imported for was_imported, _ in answers] == [False, True, True]
    assert len({number for _, number in answers}) == 3


@pytest.mark.parametrize(
    ("settings", "kind", "words"),
    [
        ({"workers": 0}, ValueError, "workers must be"),
        ({"workers": 10**6}, ValueError, "workers must be at most"),
        ({"standby": True}, ValueError, "standby must be"),
        ({"timeout": "10"}, ValueError, "timeout must be"),
        ({"idle": 0}, ValueError, "idle must be"),
        ({"load_timeout": float("nan")}, ValueError, "load_timeout must be"),
        ({"queue": -1}, ValueError, "queue must be"),
        ({"queue_bytes": "lots"}, ValueError, "queue_bytes"),
        ({"queue_bytes": 64}, ValueError, "64MiB"),
        ({"limit": "4 parsecs"}, ValueError, "limit"),
        ({"fallback": "sometimes"}, ValueError, "fallback"),
        ({"result_device": "cuda"}, ValueError, "result_device"),
        ({"warmup": [1]}, ValueError, "warmup must be a tuple"),
        ({"preload": 3}, ValueError, "preload"),
        ({"timout": 3}, ValueError, "Did you mean timeout"),
        ({"cpu_load": "module.load"}, ValueError, "module:load"),
        ({"cpu_load": lambda device, lock=threading.Lock(): lock}, TypeError, "cpu_load cannot be sent"),  # noqa: B008
    ],
)
def test_a_bad_setting_is_named_before_anything_starts(settings, kind, words):
    before = family()
    with pytest.raises(kind, match=words):
        oakum.Service(echo, **settings)
    assert family().keys() <= before.keys()
