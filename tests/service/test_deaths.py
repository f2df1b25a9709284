"""Real processes, really killed, at every stage. ``tidy`` checks that each test leaves nothing."""

import os
import signal
import subprocess
import sys

import pytest

import oakum
from recovery.common import raises, start
from service import models
from service.common import (
    LONG,
    MIB,
    descriptors,
    family,
    free_memory,
    kinds,
    named,
    pids,
    quietly,
    reap_orphans,
    tidy,
)
from service.models import Gate, OnPickle, OnUnpickle, call, die, gpu_array, lines, tally
from support import isolated
from support.driver import wait_until

ENDINGS = {
    "segfault": (oakum.WorkerDied, "SIGSEGV"),
    "abort": (oakum.WorkerDied, "SIGABRT"),
    "kill": (oakum.WorkerDied, "SIGKILL"),
    "exit": (oakum.WorkerDied, "exited with status 3"),
    "hang": (oakum.DeadlineExceeded, "timeout=0.3 s"),
    "stall": (oakum.DeadlineExceeded, "timeout=0.3 s"),
    "fault": (oakum.ContextLost, "ILLEGAL_ADDRESS"),
}


def endings(machine):
    return {how: ENDINGS[how] for how in ENDINGS if machine == "simulator" or how not in ("fault", "stall")}


@pytest.mark.parametrize("stage", ["unpickling", "running", "pickling", "streaming"])
@isolated(on=("simulator", "none"))
@tidy
def test_a_death_costs_only_the_request_that_was_running(stage, tmp_path, machine):
    quietly()

    def end(how):
        tally(tmp_path / how)
        die(how)

    def items(how):
        yield "first"
        end(how)

    with oakum.Service(call, standby=1) as service:
        for how, (kind, word) in endings(machine).items():
            view = service.options(timeout=0.3 if kind is oakum.DeadlineExceeded else None)
            before = service.submit(abs, -1)
            if stage == "streaming":
                stream = view.stream(items, how)
                guilty = start(lambda stream=stream: (next(stream), next(stream)))
            elif stage == "unpickling":
                guilty = view.submit(abs, OnUnpickle(end, how))
            else:
                guilty = view.submit(end, how) if stage == "running" else view.submit(OnPickle, end, how)
            after = [service.submit(tally, tmp_path / f"{how}-{at}") for at in range(3)]
            with raises(kind, word):
                guilty.result(LONG)
            assert [future.result(LONG) for future in (before, *after)] == [1, 1, 1, 1]
            assert lines(tmp_path / how) == ["ran"]
        health = service.wait_ready(LONG).health()
        assert (health.state, health.faults, len(health.workers)) == ("ready", len(endings(machine)), 2)


@isolated
@tidy
def test_a_fault_that_the_request_never_sees_is_still_its_own():
    quietly()

    def fault_unnoticed():
        from oakum.testing import simulator

        print("Assertion `index < size` failed.\x1b[2J", file=sys.stderr)
        simulator.kill_context()
        return "a wrong answer"

    with oakum.Service(call) as service:
        with raises(oakum.ContextLost, "cuda:0", "Assertion `index < size` failed.") as caught:
            service(fault_unnoticed)
        assert "\x1b" not in str(caught[0])
        assert (caught[0].device, service.health().last_fault.kind) == ("cuda:0", "context_lost")
        assert service(abs, -2) == 2


@isolated
@tidy
def test_a_fault_does_not_make_the_caller_import_the_workers_framework(tmp_path):
    quietly()
    (tmp_path / "heavy.py").write_text("class KernelError(RuntimeError):\n    pass\n")
    sys.path.append(str(tmp_path))

    def fault():
        from oakum.testing import simulator

        simulator.kill_context()
        raise __import__("heavy").KernelError("CUDA error: device-side assert triggered")

    with oakum.Service(call) as service, raises(oakum.ContextLost) as caught:
        service(fault)
    assert "heavy" not in sys.modules
    assert "KernelError: CUDA error: device-side assert" in str(caught[0].__cause__)


@isolated
@tidy
def test_two_faults_before_the_next_standby_is_ready(tmp_path):
    quietly()
    gate = Gate(tmp_path)
    gate.open()
    with oakum.Service(lambda device: gate.hold(call(device)), standby=1) as service:
        service.wait_ready(LONG)
        (standby,) = pids(service, "standby")
        gate.shut()
        with raises(oakum.ContextLost):
            service(die, "fault")
        assert service(os.getpid) == standby
        with raises(oakum.ContextLost):
            service(die, "fault")
        innocent = service.submit(abs, -1)
        assert (service.health().state, service.health().ok, pids(service)) == ("degraded", True, [])
        gate.open()
        assert innocent.result(LONG) == 1
        assert len(pids(service.wait_ready(LONG))) == 2


@pytest.mark.parametrize("stage", ["loading", "building", "sharing", "warming"])
@isolated(on=("simulator", "none"))
@tidy
def test_a_death_while_loading_is_retried(stage, tmp_path):
    events = quietly()

    def die_once(now):
        if now == stage and tally(tmp_path / "attempts") == 1:
            die("kill")

    def load(device):
        def build():
            die_once("building")
            return gpu_array(device, 4 * MIB), OnPickle(die_once, "sharing")

        die_once("loading")
        weights, _ = oakum.shared_weights(build)
        return lambda now=None: die_once(now) or weights.size

    with oakum.Service(load, standby=1, warmup=("warming",)) as service:
        assert service() == 4 * MIB
        health = service.wait_ready(LONG).health()
        assert (len(health.workers), health.last_fault.kind) == (2, "load_failed")
        assert 4 * MIB <= health.shared_bytes < 8 * MIB
    assert kinds(events) == [("retry", "load_failed")]


@isolated(on=("simulator", "none"))
@tidy
def test_a_request_that_races_an_idle_workers_death_is_innocent(tmp_path):
    quietly()
    with oakum.Service(call, standby=1) as service:
        for attempt in range(12):
            worker = service(os.getpid)
            os.kill(worker, signal.SIGSTOP)
            wait_until(lambda worker=worker: "T (stopped)" in open_text(f"/proc/{worker}/status"))
            path = tmp_path / str(attempt)
            future = service.submit(tally, path) if attempt % 2 else start(service, tally, path)
            if attempt % 4 < 2:
                wait_until(lambda: service.health().running)
            os.kill(worker, signal.SIGKILL)
            assert future.result(LONG) == 1
        assert service.health().failed == 0


@isolated(on="none")
@tidy
def test_a_worker_that_hangs_between_requests_is_replaced_and_costs_none():
    events = quietly()
    with oakum.Service(call, standby=1, timeout=1) as service:
        (worker,), (standby,) = pids(service.wait_ready(LONG), "active"), pids(service, "standby")
        os.kill(worker, signal.SIGSTOP)
        wait_until(lambda: "T (stopped)" in open_text(f"/proc/{worker}/status"))
        assert service(os.getpid) == standby
    assert kinds(events) == [("restart", "unresponsive")]


@isolated(on="none")
@tidy
def test_a_supervisor_that_cannot_start_gives_unavailable():
    quietly()
    sys.executable = "/bin/false"
    with oakum.Service(call) as service:
        with raises(oakum.Unavailable, "exited with status 1", "3 times"):
            service(abs, 1)
        wait_until(lambda: service.health().state == "failed")


def open_text(path):
    with open(path) as file:
        return file.read()


@isolated(on=("simulator", "none"))
@tidy
def test_a_dead_standby_and_a_dead_template_are_replaced_and_cost_nothing():
    events = quietly()
    with oakum.Service(call, standby=1) as service:
        (active,), (standby,) = pids(service.wait_ready(LONG), "active"), pids(service, "standby")
        template = named("oakum-template")
        os.kill(template, signal.SIGKILL)
        os.kill(standby, signal.SIGKILL)
        wait_until(lambda: pids(service, "standby") not in ([], [standby]))
        assert service(os.getpid) == active
        assert named("oakum-template") != template
    assert sorted(kinds(events)) == [("restart", "template_died"), ("restart", "worker_died")]


@pytest.mark.parametrize("kills", [1, 2])
@isolated(on="none")
@tidy
def test_an_import_is_blamed_for_a_killed_template_only_the_second_time(kills, tmp_path):
    events, gate = quietly(), Gate(tmp_path)
    (tmp_path / "slow_import.py").write_text(
        "import os\nfrom service.models import Gate\n"
        f"Gate({str(tmp_path)!r}).hold()\nimporter = os.getpid()\n"
    )
    sys.path.append(str(tmp_path))
    with oakum.Service(call, preload="slow_import") as service:
        for count in range(1, kills + 1):
            os.kill(gate.await_arrivals(count)[-1], signal.SIGKILL)
        gate.await_arrivals(kills + 1)
        gate.open()
        is_preloaded = service(lambda: __import__("slow_import").importer != os.getpid())
    assert is_preloaded == (kills == 1)
    assert kinds(events) == [("restart", "template_died"), ("preload", "left_to_workers")][:kills]


@isolated(on=("simulator", "none"))
@tidy
def test_a_dead_supervisor_costs_only_the_running_requests(tmp_path):
    events = quietly()
    gate = Gate(tmp_path)
    with oakum.Service(call, workers=2, standby=1) as service:
        old = family() if service.wait_ready(LONG) else None
        running = [start(service, gate.hold), service.submit(gate.hold)]
        gate.await_arrivals(2)
        waiting = [service.submit(tally, tmp_path / str(at)) for at in range(6)]
        os.kill(named("oakum-super"), signal.SIGKILL)
        for future in running:
            with raises(oakum.WorkerDied, "supervisor", "SIGKILL"):
                future.result(LONG)
        assert [future.result(LONG) for future in waiting] == [1] * 6
        assert len(pids(service.wait_ready(LONG))) == 3
        wait_until(lambda: reap_orphans() or not old.keys() & family().keys())
    assert kinds(events) == [("restart", "supervisor_died")]


CALLER = """
import os, subprocess, sys, threading, time
import oakum

def load(device):
    held = oakum.allocate("8MiB")
    def work():
        subprocess.Popen(["sleep", "600"])
        print("running", held.size)
        time.sleep(600)
    return work

# The thread that starts a service may end long before the process does.
made = []
thread = threading.Thread(target=lambda: made.append(oakum.Service(load, standby=1).wait_ready()))
thread.start()
thread.join()
if sys.argv[1] == "forked":
    import ctypes
    if (child := ctypes.PyDLL(None).fork()) == 0:  # No handler closes what it inherits.
        ctypes.PyDLL(None).pause()
    print(child)
made[0]()
"""


@pytest.mark.parametrize("how", ["alone", "forked"])
@isolated(on=("simulator", "none"))
@tidy
def test_nothing_outlives_a_caller_that_is_killed(how, machine):
    with subprocess.Popen([sys.executable, "-c", CALLER, how], stdout=subprocess.PIPE, text=True) as caller:
        survivors = {int(caller.stdout.readline())} if how == "forked" else set()
        try:
            assert caller.stdout.readline().startswith("running")
            assert sorted(family(caller.pid).values()).count("oakum-worker") == 2
            assert machine == "none" or free_memory() <= 240 * MIB
            caller.kill()
            caller.wait()
            wait_until(lambda: reap_orphans() or family().keys() == survivors)
        finally:
            caller.kill()
            for pid in survivors:
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)


@isolated
@tidy
def test_faults_leak_nothing_in_the_caller_the_supervisor_or_the_template():
    quietly()

    def holdings():
        service.wait_ready(LONG)
        wait_until(lambda: len(family()) == 4 and "oakum-prefork" in family().values())
        assert service(len, bytes(MIB)) == MIB
        processes = ("self", named("oakum-super"), named("oakum-template"))
        return [len(descriptors(pid)) for pid in processes], free_memory()

    with oakum.Service(call) as service:
        before = holdings()
        for how in ("fault", "abort") * 5:
            with raises(oakum.OakumError):
                service(lambda how, _: die(how), how, bytes(MIB))
        wait_until(lambda: holdings() == before, 5)


@isolated(on="none")
@tidy
def test_a_workers_own_children_end_with_it():
    quietly()

    def start_a_child_and_die():
        models.child = subprocess.Popen(["sleep", "600"])
        die("abort")

    with oakum.Service(call) as service:
        with raises(oakum.WorkerDied):
            service(start_a_child_and_die)
        wait_until(lambda: "sleep" not in family().values())
