"""A service's workers leave the card without ending, and services make room for each other."""

import ctypes
import os
import random
import signal
import threading
import time

import pytest

import oakum
from leaving.common import MIB, claims, counter, filled, free_memory, on_the_card
from oakum import _native
from recovery.common import raises, start
from service.common import kinds, pids, quietly, tidy
from service.models import Gate, gpu_array
from support import driver, isolated
from support.driver import wait_until


def hold_all_but_the_first(gate, mark):
    try:
        mark.mkdir()
    except FileExistsError:
        gate.hold()


def asleep(service):
    wait_until(lambda: service.health().state == "asleep")


def states():
    """Of the services, as their neighbours know them, oldest first."""
    found = [each for each in _native.survey_neighbours() if each.role.name == "service"]
    return [each.state.name for each in sorted(found, key=lambda each: each.pid)]


def take(size):
    """This process needs so much of the card for a moment."""
    oakum.allocate(size).free()
    oakum.empty_cache()


@pytest.mark.parametrize("options", [{}, {"standby": 1, "concurrency": 2}, {"standby": 1, "limit": "200MiB"}])
@isolated
@tidy
def test_a_wake_runs_no_load_and_keeps_the_workers_state(options):
    events = quietly()
    with oakum.Service(counter(8 * MIB, 64 * MIB), idle=0.1, **options) as service:
        pid, _, mark = service.wait_ready()()
        for calls in (2, 3, 4):
            asleep(service)
            assert (free_memory(), on_the_card()) == (256 * MIB, {})
            assert service() == (pid, calls, mark)
        assert len(pids(service.wait_ready())) == 1 + options.get("standby", 0)
    assert kinds(events).count(("sleep", "idle")) <= kinds(events).count(("wake", "request")) + 1


@pytest.mark.parametrize("trouble", ["old driver", "managed memory", "killed", "restart", "reload"])
@isolated
@tidy
def test_a_worker_that_cannot_leave_or_return_is_replaced(trouble):
    def load(device):
        if trouble == "managed memory":
            driver.get("cuMemAllocManaged", ..., MIB, 1)
        return counter(MIB, 8 * MIB)(device)

    if trouble == "old driver":
        os.environ["OAKUM_SIMULATOR_DRIVER"] = "old"
    events = quietly()
    with oakum.Service(load, idle=0.1) as service:
        pid, _, mark = service()
        asleep(service)
        assert free_memory() == 256 * MIB
        if trouble == "killed":
            os.kill(pid, signal.SIGKILL)
        elif trouble in ("restart", "reload"):
            getattr(service, trouble)()
        other, calls, kept = service()
        assert (other != pid, calls, kept) == (True, 1, other if trouble == "reload" else mark)
        assert (("unload", "idle") in kinds(events)) == (" " in trouble)


@isolated
@tidy
def test_with_the_card_filled_a_request_fails_and_the_next_one_finds_the_weights():
    quietly()
    with oakum.Service(counter(MIB, 64 * MIB), idle=0.1, standby=1) as service:
        mark = service.wait_ready()()[2]
        asleep(service)
        with filled(leave=8 * MIB), raises(oakum.Unavailable, "OutOfMemory"):
            service()
        service.restart()
        assert service()[2] == mark


@pytest.mark.parametrize("has_the_gil", [False, True])
@isolated
@tidy
def test_a_workers_own_thread_never_finds_the_weights_gone(has_the_gil, tmp_path):
    def load(device):
        weights = oakum.shared_weights(lambda: gpu_array(device, 8 * MIB))
        library = (ctypes.PyDLL if has_the_gil else ctypes.CDLL)("libcuda.so.1")
        codes = []

        def read():
            driver.use()
            wait_until((tmp_path / "go").exists)
            (tmp_path / "calling").touch()
            codes.append(
                library.cuMemcpyDtoH_v2(
                    ctypes.create_string_buffer(4), ctypes.c_uint64(weights.data.ptr), ctypes.c_size_t(4)
                )
            )
            (tmp_path / "called").touch()

        (thread := threading.Thread(target=read, daemon=True)).start()
        return lambda joins: (joins and thread.join(), os.getpid(), codes)[1:]

    with oakum.Service(load, idle=0.1) as service:
        pid, _ = service(False)
        asleep(service)
        (tmp_path / "go").touch()
        wait_until((tmp_path / ("called" if has_the_gil else "calling")).exists)
        assert service.health().state == "asleep"
        other, codes = service(True)
        assert (other == pid, codes) == (not has_the_gil, [0])


@isolated
@tidy
def test_the_longest_quiet_makes_room_and_both_sides_hear_of_it():
    events = quietly()
    with (
        oakum.Service(counter(100 * MIB), idle="Needed") as first,
        oakum.Service(counter(2 * MIB, 98 * MIB), idle=300) as second,
    ):
        pid = first()[0]
        second()
        wait_until(lambda: all(each.updated - each.quiet_since > 0.1 for each in _native.survey_neighbours()))
        with oakum.Service(counter(100 * MIB), idle=300) as third:
            third()
            assert [each.health().state for each in (first, second, third)] == ["asleep", "ready", "ready"]
            assert first()[:2] == (pid, 2)
            asleep(second)
            assert third.health().state == "ready"
    assert kinds(events).count(("sleep", "neighbour")) == kinds(events).count(("make_room", "neighbour")) == 2


@pytest.mark.parametrize("standby", [0, 1])
@isolated
@tidy
def test_only_the_weights_go_if_their_room_is_enough_and_the_contexts_when_it_is_not(standby):
    events, contexts = quietly(), (1 + standby) * 20 * MIB
    with oakum.Service(counter(20 * MIB, 150 * MIB), idle="needed", standby=standby) as service:
        pid, _, mark = service.wait_ready()()
        for calls in (2, 3):
            take(200 * MIB)
            asleep(service)
            assert (states(), free_memory()) == (["parked"], 256 * MIB - contexts)
            assert service() == (pid, calls, mark)
            assert len(pids(service.wait_ready())) == 1 + standby
        assert ("leave", "neighbour") not in kinds(events)
        take(200 * MIB), take(250 * MIB)
        wait_until(lambda: states() == ["away"])
        assert (service.health().state, free_memory()) == ("asleep", 256 * MIB)
        assert service() == (pid, 4, mark)


@isolated
@tidy
def test_a_parked_service_leaves_altogether_once_it_has_been_idle_for_long_enough():
    events = quietly()
    with oakum.Service(counter(20 * MIB, 150 * MIB), idle=3) as service:
        pid, _, mark = service()
        take(200 * MIB)
        wait_until(lambda: free_memory() == 256 * MIB and ("leave", "idle") in kinds(events))
        assert service() == (pid, 2, mark)


@pytest.mark.parametrize("trouble", ["killed", "restart", "reload", "filled"])
@isolated
@tidy
def test_a_parked_worker_can_be_replaced(trouble):
    def load(device):
        count, kept = counter(MIB, 130 * MIB)(device), oakum.allocate(80 * MIB)
        return lambda: kept.size and count()

    quietly()
    with oakum.Service(load, idle="needed") as service:
        pid, _, mark = service()
        take(150 * MIB)
        wait_until(lambda: states() == ["parked"])
        if trouble == "killed":
            os.kill(pid, signal.SIGKILL)
        elif trouble == "filled":
            with filled(leave=8 * MIB), raises(oakum.Unavailable, "OutOfMemory"):
                service()
        getattr(service, "reload" if trouble == "reload" else "restart")()  # Two do not fit.
        other, calls, kept = service()
        assert (other != pid, calls, kept == mark) == (True, 1, trouble != "reload")


@isolated
@tidy
def test_a_slow_reload_keeps_no_parked_context_on_the_card(tmp_path):
    gate = Gate(tmp_path)
    quietly()

    def load(device):
        hold_all_but_the_first(gate, tmp_path / "first")
        return counter(40 * MIB, 150 * MIB)(device)

    with oakum.Service(load, idle="needed") as service:
        service()
        take(200 * MIB)
        reloading = start(service.reload)
        gate.await_arrivals()
        wait_until(lambda: free_memory() == 256 * MIB)
        gate.open()
        reloading.result(60)


@isolated
@tidy
def test_a_signal_handler_in_a_parked_worker_never_reaches_the_unmapped_weights(tmp_path):
    def load(device):
        weights = oakum.shared_weights(lambda: gpu_array(device, 200 * MIB))

        def read(*_):
            code = driver.status("cuMemcpyDtoH_v2", ctypes.create_string_buffer(4), weights.data.ptr, 4)
            (tmp_path / f"{code}.code").touch()

        signal.signal(signal.SIGUSR1, read)
        return os.getpid

    def has_been_refused():
        os.kill(pid, signal.SIGUSR1)
        return (tmp_path / "46.code").exists()

    quietly()
    with oakum.Service(load, idle="needed") as service:
        pid = service()
        take(100 * MIB)
        wait_until(has_been_refused)
        assert service() != pid


@isolated
@tidy
def test_a_parked_workers_threads_may_ask_and_free_but_their_work_waits(tmp_path):
    def load(device):
        weights, codes = oakum.shared_weights(lambda: gpu_array(device, 200 * MIB)), []

        def use():
            driver.use()
            stream, library = ctypes.c_void_p(driver.create_stream()), ctypes.PyDLL("libcuda.so.1")
            (tmp_path / "ready").touch()
            wait_until((tmp_path / "go").exists)
            codes.extend([library.cuStreamQuery(stream), library.cuStreamDestroy_v2(stream)])
            (tmp_path / "asked").touch()
            codes.append(len(driver.read(weights.data.ptr, 4)))

        (thread := threading.Thread(target=use, daemon=True)).start()
        return lambda joins: (joins and thread.join(), os.getpid(), codes)[1:]

    quietly()
    with oakum.Service(load, idle="needed") as service:
        pid, _ = service(False)
        wait_until((tmp_path / "ready").exists)
        take(100 * MIB)
        wait_until(lambda: states() == ["parked"])
        (tmp_path / "go").touch()
        wait_until((tmp_path / "asked").exists)
        assert service(True) == (pid, [0, 0, 4])


@isolated(env={"OAKUM_WAIT": "10 min"})
@tidy
def test_a_parked_service_that_waits_leaves_for_a_request_that_needs_its_room(tmp_path):
    events, gate = quietly(), Gate(tmp_path)

    def load(device):
        kept = oakum.allocate(150 * MIB)
        return lambda grows: gate.hold() or oakum.allocate(100 * MIB).size if grows else kept.size

    with oakum.Service(counter(20 * MIB, 150 * MIB), idle="needed", standby=1) as parked:
        pid, _, mark = parked.wait_ready()()
        with oakum.Service(load, idle="needed") as busy:
            growing = busy.submit(True)
            gate.await_arrivals()
            waiting = parked.submit()
            wait_until(lambda: [each.role.name for each in claims()] == ["waking"])
            assert ("leave", "neighbour") not in kinds(events)
            gate.open()
            assert (growing.result(60), waiting.result(60)) == (100 * MIB, (pid, 2, mark))


@isolated
@tidy
def test_a_service_without_idle_is_never_moved_and_the_error_names_it():
    quietly()
    with oakum.Service(counter(100 * MIB), standby=1) as fixed:
        fixed.wait_ready()
        words = "holds 200.0 MiB and stays because it has no idle setting"
        with oakum.Service(counter(100 * MIB), idle=300) as late, raises(oakum.Unavailable, words):
            late()
        assert fixed.health().state == "ready"


@isolated
@tidy
def test_a_service_with_an_open_stream_stays():
    quietly()

    def load(device):
        kept = oakum.allocate(200 * MIB)
        return lambda: (yield from [kept.size] * 10_000)

    with oakum.Service(load, idle="needed") as service:
        items = service.stream()
        next(items)
        with oakum.Service(counter(100 * MIB)) as other:
            with raises(oakum.Unavailable, "it has a stream open"):
                other()
            items.close()
            other.restart()
            assert other()[1] == 1


@pytest.mark.parametrize("standby", [0, 1])
@isolated
@tidy
def test_a_long_request_holds_up_no_others_once_the_neighbour_has_given_up(standby):
    events = quietly()

    def load(device):
        count, stop = counter(MIB, 200 * MIB)(device), threading.Event()
        return lambda order: {"job": lambda: stop.wait(60), "stop": stop.set, "count": count}[order]()

    with oakum.Service(load, idle="needed", concurrency=4, standby=standby) as service:
        service.wait_ready()
        pid, _, mark = service("count")
        job = service.submit("job")
        wait_until(job.running)
        os.environ["OAKUM_WAIT"] = "7"  # Longer than the service's turn, and much shorter than its own wait.
        with raises(oakum.OutOfMemory):
            oakum.allocate(100 * MIB)
        wait_until(lambda: ("sleep", "neighbour") in kinds(events))
        assert service.submit("count").result(10) == (pid, 2, mark)
        with raises(oakum.OutOfMemory, "it is running a long request"):
            oakum.allocate(100 * MIB)
        service("stop")
        assert job.result(20)
        wait_until(lambda: not start(lambda: oakum.allocate(100 * MIB).free()).exception(30))
        oakum.empty_cache()
        assert service("count") == (pid, 3, mark)


@isolated
@tidy
def test_wait_ready_is_not_undone_by_a_neighbour_while_a_standby_loads(tmp_path):
    events, gate = quietly(), Gate(tmp_path)

    def load(device):
        kept = oakum.allocate(60 * MIB)
        hold_all_but_the_first(gate, tmp_path / "first")
        return lambda: kept.size

    with oakum.Service(load, idle="needed", standby=1) as service:
        ready = start(service.wait_ready)
        gate.await_arrivals()
        wait_until(lambda: any(each.role == "active" for each in service.health().workers))
        taken = start(oakum.allocate, 200 * MIB)
        wait_until(lambda: taken.done() or any(time.monotonic() > each.since + 1 for each in claims()))
        assert ("sleep", "neighbour") not in kinds(events)
        gate.open()
        assert (ready.result(30), taken.result(30).size) == (service, 200 * MIB)
    taken.result().free(), oakum.empty_cache()


@isolated
@tidy
def test_a_service_that_is_loading_with_its_weights_mapped_is_waited_for(tmp_path):
    gate = Gate(tmp_path)
    quietly()

    def load(device):
        count = counter(MIB, 200 * MIB)(device)
        gate.hold()
        return count

    with oakum.Service(load, idle="needed") as service:
        gate.await_arrivals()
        taken = start(take, 100 * MIB)
        wait_until(lambda: taken.done() or any(time.monotonic() > each.since + 0.5 for each in claims()))
        gate.open()
        taken.result(30)
        assert service()[1] == 1


@isolated(env={"OAKUM_WAIT": "10 min"})
@tidy
def test_two_whose_standbys_each_need_the_other_to_leave_both_get_ready(tmp_path):
    gate = Gate(tmp_path)
    quietly()

    def service(name):
        def load(device):
            hold_all_but_the_first(gate, tmp_path / name)
            kept = oakum.allocate(100 * MIB)
            return lambda: kept.size

        return oakum.Service(load, idle="needed", standby=1)

    with service("one") as one, service("other") as other:
        waits = [start(each.wait_ready) for each in (one, other)]
        gate.await_arrivals(2)
        wait_until(lambda: one.health().workers and other.health().workers)
        gate.open()
        assert [each.result(60) for each in waits] == [one, other]


@pytest.mark.parametrize("standby", [0, 1])
@isolated
@tidy
def test_three_busy_services_take_turns_where_two_fit_and_none_starves(standby):
    import contextlib

    events, done = quietly(), threading.Event()

    def turns():
        return kinds(events).count(("sleep", "neighbour"))

    def keep_calling(service, answers):
        while not done.is_set():
            answers.append(service()[::2])

    with contextlib.ExitStack() as stack:
        load = counter(10 * MIB, 80 * MIB)
        services = [
            stack.enter_context(oakum.Service(load, idle="needed", standby=standby)) for _ in range(3)
        ]
        answers = [[] for _ in services]
        callers = [start(keep_calling, *each) for each in zip(services, answers, strict=True)]
        wait_until(lambda: (turns() >= 3 and all(answers)) or any(each.done() for each in callers), 60)
        before = list(map(len, answers))
        wait_until(
            lambda: all(len(each) > count + 100 for each, count in zip(answers, before, strict=True)), 60
        )
        done.set()
        for caller in callers:
            caller.result(60)
    assert [len({mark for _, mark in each}) for each in answers] == [1, 1, 1]
    assert sum(map(len, answers)) > 20 * turns()


@isolated(timeout=200)
@tidy
def test_ten_services_that_total_three_times_the_card_all_answer():
    import contextlib

    quietly()

    def ask(source):
        for (service,) in (source.choices(services, [1 / rank for rank in range(1, 11)]) for _ in range(20)):
            service()

    with contextlib.ExitStack() as stack:
        services = [
            stack.enter_context(oakum.Service(counter(16 * MIB, 60 * MIB), idle=300)) for _ in range(10)
        ]
        for caller in [*map(start, services), *(start(ask, random.Random(seed)) for seed in range(3))]:
            caller.result(150)
