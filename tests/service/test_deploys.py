"""Restarts and reloads lose no request, and never mix versions."""

import contextlib
import functools
import os
import signal
import sys
import threading

import pytest

import oakum
from recovery.common import raises, start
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
from service.models import Gate, call, gpu_array
from serving.common import command, serving
from support import isolated
from support.driver import wait_until

MODEL = """
import pathlib, numpy, oakum
def load(device):
    {first}
    weights = oakum.shared_weights(lambda: numpy.load(pathlib.Path(__file__).with_name("weights.npy")))
    return lambda before=int: before() or ({number}, int(weights[0]))
"""


def publish(folder, number, first="pass"):
    import numpy

    with open(os.path.join(folder, "model.py"), "w") as file:
        file.write(MODEL.format(number=number, first=first))
    numpy.save(os.path.join(folder, "weights.npy"), [number])


@contextlib.contextmanager
def traffic(service, *args):
    """Yields the answers, each with the readiness at that time. Any error fails the test."""
    seen, stop = [], threading.Event()

    def run():
        while not stop.is_set():
            seen.append((service(*args), service.health().ok))

    running = start(run)
    try:
        wait_until(lambda: seen or running.done())
        yield seen
    finally:
        stop.set()
    running.result(LONG)


@pytest.mark.parametrize("limit", [None, "128MiB"])
@isolated
@tidy
def test_a_reload_serves_the_new_code_on_the_new_weights_and_a_broken_one_changes_nothing(limit, tmp_path):
    events = quietly()
    sys.path.insert(0, str(tmp_path))
    publish(tmp_path, 1)
    with oakum.Service("model:load", workers=2, standby=1, limit=limit) as service, traffic(service) as seen:
        publish(tmp_path, 2)  # Within the same second, and of the same size.
        assert (service.restart(LONG)(), service.health().version) == ((1, 1), 1)
        assert (service.reload(timeout=LONG)(), service.health().version) == ((2, 2), 2)
        for mistake, words in [
            ("raise KeyError('typo')", "typo"),
            ("import os; os.abort()", "SIGABRT"),
            (")", "Syntax"),
        ]:
            publish(tmp_path, 3, mistake)
            with raises(oakum.Unavailable, "version 2 goes on", words):
                service.reload(timeout=LONG)
        assert (service.restart(LONG)(), service.health().version, len(pids(service))) == ((2, 2), 2, 3)
        wait_until(lambda: list(family().values()).count("oakum-template") == 1)
        wait_until(lambda: sum("oakum-code" in each for each in descriptors(named("oakum-super"))) == 1)
    assert list(dict.fromkeys(seen)) == [((1, 1), True), ((2, 2), True)]
    assert [reason for kind, reason in kinds(events) if kind == "reload"] == ["loaded", *["load_failed"] * 3]


@isolated(on="none")
@tidy
def test_the_old_version_serves_while_the_new_one_loads_and_finishes_what_it_has_begun(tmp_path):
    quietly()
    loading, running = Gate(tmp_path, "loading"), Gate(tmp_path, "running")

    def load(name, device):
        return ((name == "old" or loading.hold()) and None) or (lambda before=int: before() or name)

    with oakum.Service(functools.partial(load, "old")) as service:
        service.wait_ready(LONG)
        with raises(oakum.DeadlineExceeded, "next version"):
            service.reload(functools.partial(load, "new"), timeout=0.01)
        loading.await_arrivals()
        assert service() == "old"
        begun = service.submit(running.hold)
        running.await_arrivals()
        loading.open()
        assert (service(), begun.done()) == ("new", False)
        running.open()
        assert begun.result(LONG) == "old"
        os.kill(named("oakum-super"), signal.SIGKILL)
        wait_until(lambda: service.health().faults)
        assert (service(), service.health().version) == ("new", 2)
    wait_until(lambda: reap_orphans() or not family())


@isolated
@tidy
def test_two_versions_that_do_not_fit_together_take_turns_and_the_old_one_wakes_if_need_be():
    events = quietly()

    def load(mebibytes, device):
        weights = oakum.shared_weights(lambda: gpu_array(device, 8 * MIB))
        held = oakum.allocate(mebibytes * MIB)
        return lambda: (held.size + weights.size) // MIB

    empty = free_memory()
    with oakum.Service(functools.partial(load, 150)) as service, traffic(service) as seen:
        assert service.reload(functools.partial(load, 160), LONG)() == 168
        with raises(oakum.Unavailable, "version 2 goes on", "allocate"):
            service.reload(functools.partial(load, 300), LONG)
        assert (service(), service.restart(LONG)()) == (168, 168)
        wait_until(lambda: empty - free_memory() < 180 * MIB)
    assert list(dict.fromkeys(seen)) == [(158, True), (168, True)]
    assert kinds(events).count(("sleep", "reload")) == 2


@pytest.mark.parametrize("limit", [None, "128MiB"])
@isolated
@tidy
def test_a_restart_stalls_nobody_behind_a_long_request_or_a_slow_load(limit, tmp_path):
    quietly()
    loading, running = Gate(tmp_path, "loading"), Gate(tmp_path, "running")
    loading.open()
    with oakum.Service(lambda device: loading.hold(call(device)), workers=3, limit=limit) as service:
        old = set(pids(service.wait_ready(LONG)))
        long_request = service.submit(running.hold, "long")
        running.await_arrivals()
        loading.shut()
        restart = start(service.restart)
        loading.await_arrivals(4)
        assert (service(os.getpid) in old, service.health().ok) == (True, True)
        loading.open()
        wait_until(lambda: service(os.getpid) not in old)
        running.open()
        assert (long_request.result(LONG), old & set(pids(restart.result(LONG)))) == ("long", set())


@isolated(on="none")
@tidy
def test_a_restart_whose_load_fails_leaves_the_old_workers_serving(tmp_path):
    quietly()
    (tmp_path / "checkpoint").touch()
    with oakum.Service(
        lambda device: (tmp_path / "checkpoint").read_text() or os.getpid, workers=2
    ) as service:
        old = pids(service.wait_ready(LONG))
        (tmp_path / "checkpoint").unlink()
        with raises(oakum.Unavailable, "checkpoint"):
            service.restart(LONG)
        assert (pids(service.wait_ready(LONG)), service.health().state) == (old, "ready")


@isolated(on="none")
@tidy
def test_readiness_stays_true_through_a_wake(tmp_path):
    gate = Gate(tmp_path)
    gate.open()
    with oakum.Service(lambda device: gate.hold(abs), idle=0.05) as service:
        wait_until(lambda: service.health().state == "asleep")
        gate.shut()
        waking = service.submit(-1)
        gate.await_arrivals(2)
        assert (service.health().state, service.health().ok) == ("starting", True)
        gate.open()
        assert waking.result(LONG) == 1


@isolated(on="none")
def test_the_commands_and_sighup_reload_and_restart_a_server(tmp_path):
    quietly()
    os.chdir(tmp_path)
    publish(tmp_path, 1)
    with serving(load="model:load") as server, oakum.connect(server.path) as model:
        with traffic(model.wait_ready(LONG)) as seen:
            publish(tmp_path, 2)
            before, done = pids(model), command("restart", "--socket", server.path)
            assert (done.stdout, model(), pids(model) != before) == ("Version 1 is ready.\n", (1, 1), True)
            assert (command("reload", "--socket", server.path).stdout, model()) == (
                "Version 2 is ready.\n",
                (2, 2),
            )
            publish(tmp_path, 3, "raise KeyError('typo')")
            done = command("reload", "--socket", server.path)
            assert (done.returncode, "typo" in done.stderr, "model.py" in done.stderr) == (1, True, True)
            publish(tmp_path, 4)
            server.send_signal(signal.SIGHUP)
            wait_until(lambda: model.health().version == 3 and seen[-1][0] == (4, 4))
        assert list(dict.fromkeys(seen)) == [((number, number), True) for number in (1, 2, 4)]
    assert command("reload", "--socket", server.path).returncode == 1


@isolated(on="none")
def test_sigterm_to_every_process_drains():
    with serving("--standby", 1) as server, oakum.connect(server.path).wait_ready(LONG) as client:
        gate = Gate(server.folder)
        futures = [client.submit(gate.hold, number) for number in range(3)]
        gate.await_arrivals()
        for pid in (*family(server.pid), server.pid):
            os.kill(pid, signal.SIGTERM)
        wait_until(lambda: "Draining" in server.log())
        gate.open()
        assert ([future.result(LONG) for future in futures], server.wait(LONG)) == ([0, 1, 2], 0)
