"""``oakum.record`` and ``oakum run --record``."""

import asyncio
import fcntl
import os
import resource
import signal
import sys
import threading
import time
import tracemalloc

import pytest

import oakum
from front.common import foreign, take
from oakum.core import spans
from oakum.core.events import emit
from oakum.timeline import file
from oakum.timeline.file import TraceFile
from service import models
from support import isolated, run_python
from support.driver import wait_until
from timeline.common import MIB, POOL, counters, endings, records, shows


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.json"


@isolated(gpus=2)
def test_memory_is_by_library_and_gpu_beside_the_limit(path):
    oakum.install(limit="100MiB")
    with oakum.record(path):
        buffers = [oakum.allocate(8 * MIB, "cuda:0"), oakum.allocate(4 * MIB, "cuda:1")]
        _, give_back = take(foreign(), "plain", 32 * MIB)
        wait_until(lambda: shows(path, {POOL: 8 * MIB, "cuda-bindings": 32 * MIB}))
        give_back()
    assert counters(path)[-1] == {POOL: buffers[0].size}
    assert counters(path, device="cuda:1")[-1] == {POOL: 4 * MIB}
    assert counters(path, "bounds")[-1] == {"limit": 100 * MIB, "card total": 256 * MIB, "card used": 8 * MIB}


@isolated
def test_adopted_memory_counts_once(path):
    oakum.install(adopt=True)
    with oakum.record(path):
        take(foreign(), "plain", 32 * MIB)
    assert counters(path)[-1] == {"cuda-bindings": 32 * MIB}


@isolated
def test_a_peak_between_two_readings_shows_and_one_before_the_recording_does_not(path):
    from oakum.timeline import recording

    recording._SECONDS_BETWEEN_READINGS = 600
    oakum.install()
    take(foreign(), "plain", 32 * MIB)[1]()
    with oakum.record(path):
        pass
    assert counters(path) == []
    with oakum.record(path):
        take(foreign(), "plain", 64 * MIB)[1]()
    assert counters(path) == [{"cuda-bindings": 64 * MIB}, {}]


@isolated
def test_a_framework_that_is_not_counted_tells_its_own_figures(path):
    from oakum import frameworks

    class Framework(frameworks.Adapter):
        name = "Mine"

        def usage(self, index):
            return frameworks.Usage(3 * MIB, MIB)

    frameworks.started = lambda: [Framework()]
    foreign()
    with oakum.record(path):
        pass
    assert counters(path) == [{"Mine": 4 * MIB}]


@isolated
def test_recording_starts_no_driver(path):
    from oakum.testing import simulator

    with oakum.record(path), oakum.Service(models.call) as service:
        service(models.whereabouts)
    assert simulator.calls("cuInit") == 0


@isolated
def test_every_guarded_call_shows_with_its_outcome_and_device(path):
    @oakum.guard(fallback={"out_of_memory"})
    def grab(size):
        return oakum.allocate(size if oakum.current() != oakum.cpu() else 1).size

    @oakum.guard
    def outer():
        grab(1)
        raise KeyError

    grab(1), grab(1)  # The second takes the short cut, which a recording must close.
    with oakum.record(path):
        grab(1)
        grab(1 << 30)
        asyncio.run(grab.acall(1))
        with pytest.raises(KeyError):
            outer()
    grab(1)
    on_gpu = ("grab", "ok", "cuda:0")
    assert endings(path) == [on_gpu, ("grab", "ok", "cpu"), on_gpu, on_gpu, ("outer", "KeyError", "cuda:0")]
    assert "".join(record["ph"] for record in records(path, "call")) == "BEBEBEBBEE"
    assert "fallback: out_of_memory" in [record["name"] for record in records(path, "event")]
    assert (grab.stats().gpu_calls, grab.stats().cpu_calls, spans.listeners) == (6, 1, [])


def test_threads_never_tear_a_record(path):
    work = oakum.guard(lambda: None, devices=["cpu"])
    with oakum.record(path):
        threads = [threading.Thread(target=lambda: [work() for _ in range(300)]) for _ in range(6)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert endings(path) == [("<lambda>", "ok", "cpu")] * 1800


def load_hoarder(device):
    import numpy

    weights, kept = oakum.shared_weights(lambda: numpy.zeros(8)), []

    def hoard(size):
        if size is None:
            models.die("fault")
        kept.append(oakum.allocate(size))
        return len(weights)

    return hoard


@isolated
def test_a_service_shows_its_workers_memory_requests_and_faults(path):
    with oakum.Service(load_hoarder, limit="128MiB") as service:
        service(8 * MIB)
        with oakum.record(path):  # After the service has started.
            service.submit(16 * MIB).result()
            wait_until(lambda: shows(path, {POOL: 24 * MIB}))
            with pytest.raises(oakum.ContextLost):
                service(None)
            service(4 * MIB)
    assert counters(path)[-1] == {POOL: 4 * MIB}
    assert {bounds["limit"] for bounds in counters(path, "bounds")} == {128 * MIB}
    assert [outcome[1:] for outcome in endings(path)] == [
        (end, "cuda:0") for end in ("ok", "ContextLost", "ok")
    ]
    assert [record["name"] for record in records(path, "event")] == ["restart: context_lost"]


@isolated
def test_shared_weights_count_once(path):
    def load(device):
        weights = oakum.shared_weights(lambda: models.gpu_array(device, 6 * MIB))
        return lambda: weights.size

    pytest.importorskip("cupy")
    with oakum.record(path), oakum.Service(load, workers=2, preload=()) as service:
        shared = service.wait_ready().health().shared_bytes
        assert shared >= 6 * MIB
        wait_until(
            lambda: [held.get("Shared weights") for held in counters(path, whole=False)][-1:] == [shared]
        )


def test_a_killed_program_leaves_everything_up_to_the_call_that_was_running(path):
    code = f"""
        import os, oakum
        @oakum.guard
        def work(signal):
            os.kill(os.getpid(), signal)
        with oakum.record({str(path)!r}):
            work(0)
            work(9)
    """
    assert run_python(code, check=False).returncode == -signal.SIGKILL
    assert [record["ph"] for record in records(path, "call", whole=False)] == ["B", "E", "B"]


def test_memory_stays_flat_however_many_calls_are_recorded(path):
    work = oakum.guard(lambda: None, devices=["cpu"])
    with oakum.record(path):
        for _ in range(2500):  # Python's lists of free tuples fill up first.
            work()
        tracemalloc.start()
        try:
            for _ in range(2000):
                work()
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert len(endings(path)) == 4500
    assert peak < 200_000, "Those calls wrote over 400,000 bytes."


@isolated(on="none")
@pytest.mark.parametrize("reason", ["too_large", "write_failed"])
def test_a_full_file_ends_the_recording_and_says_so(path, reason):
    from oakum.timeline.parsing import read_timeline

    heard, work = [], oakum.guard(lambda: 7)
    oakum.on_event(heard.append)
    if reason == "write_failed":
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
    with oakum.record(path, max_size="64 kb"):
        while not heard:
            assert work() == 7
        wait_until(lambda: not spans.listeners)
        size = path.stat().st_size
        assert work() == 7
    assert [(event.kind, event.reason) for event in heard] == [("record_stopped", reason)]
    assert path.stat().st_size <= size + len("\n]\n")
    assert not read_timeline(path).is_whole
    assert read_timeline(path).calls


@isolated(on="none")
def test_a_forked_child_adds_its_calls_until_the_parent_ends_the_file(path):
    import warnings

    warnings.simplefilter("ignore", DeprecationWarning)
    work, (wait, go) = oakum.guard(lambda: None), os.pipe()
    with oakum.record(path):
        if (child := os.fork()) == 0:
            work()
        else:
            wait_until(lambda: '"E"' in path.read_text())
    if child == 0:
        os._exit(0)
    with oakum.record(path.with_name("other.json")):
        if (late := os.fork()) == 0:
            os.read(wait, 1)
            work()
            os._exit(0)
    os.write(go, b"!")
    assert os.waitpid(child, 0)[1] == os.waitpid(late, 0)[1] == 0
    assert {record["pid"] for record in records(path, "call")} == {child}
    assert endings(path.with_name("other.json")) == []


def test_any_detail_of_an_event_stays_valid_json(path):
    with oakum.record(path):
        emit("retry", "cpu", 'a"\n\udc80', "why", ratio=float("nan"), thing={1}, text="x" * 10**6)
    [event] = records(path, "event")
    assert (event["args"]["name"], event["args"]["ratio"], event["args"]["thing"]) == (
        'a"\n\udc80',
        "nan",
        "{1}",
    )
    assert path.stat().st_size < 5000


def test_a_recording_that_cannot_start_raises_and_harms_no_other(path):
    with oakum.record(path):
        emit("retry", "cpu", "kept", "why")
        for wrong, options, error in [
            (path, {}, oakum.InUse),
            (path.parent / "absent" / "trace.json", {}, FileNotFoundError),
            (3, {}, TypeError),
            (path, {"max_size": 10}, ValueError),
        ]:
            with pytest.raises(error), oakum.record(wrong, **options):
                pass
    assert [record["args"]["name"] for record in records(path, "event")] == ["kept"]


PROGRAM = """
import sys, oakum
from front.common import foreign, take
from service import models
take(foreign(), "plain", 48 << 20)[1]()
oakum.guard(lambda: None)()
with oakum.Service(models.call) as service:
    try:
        service(models.die, "out_of_memory")
    except oakum.OutOfMemory:
        sys.exit(3)
"""


def test_run_records_memory_calls_and_events_and_keeps_the_status(path):
    command = ["-m", "oakum", "run", "--limit", "25%", "--report", "--record", str(path), "--"]
    done = run_python([*command, sys.executable, "-c", PROGRAM], gpus=1, check=False)
    assert done.returncode == 3, done.stderr
    assert "peak of 48.0 MiB" in done.stderr
    assert {"cuda-bindings": 48 * MIB} in counters(path)
    assert counters(path, "bounds")[-1]["limit"] == 64 * MIB
    assert [ending[:2] for ending in endings(path)] == [("<lambda>", "ok"), ("call", "TooLarge")]
    events = [(record["name"], record["pid"]) for record in records(path, "event")]
    assert len({pid for _, pid in events}) == 1, "A worker's events come once, through its caller."


def test_run_starts_nothing_that_it_cannot_record(tmp_path):
    command = [
        "-m",
        "oakum",
        "run",
        "--record",
        str(tmp_path / "absent" / "a.json"),
        "touch",
        str(tmp_path / "ran"),
    ]
    done = run_python(command, check=False)
    assert (done.returncode, os.listdir(tmp_path)) == (125, [])
    assert "No such file or directory" in done.stderr


@pytest.mark.whole_card
@isolated(on="gpu")
def test_pytorch_shows_without_install_and_a_graph_capture_is_not_disturbed(path):
    import torch

    with oakum.record(path):
        tensor = torch.ones(256 * MIB, dtype=torch.uint8, device="cuda")
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            doubled = tensor * 2
            wait_until(lambda: counters(path, whole=False)[-1].get("PyTorch", 0) >= 512 * MIB)
        graph.replay()
    print(counters(path)[-1], counters(path, "bounds")[-1])
    assert int(doubled[-1]) == 2
    assert counters(path, "bounds")[-1]["card used"] > 512 * MIB


def test_an_address_from_another_container_does_not_open_a_file_of_this_process(tmp_path):
    with open(tmp_path / "database", "w") as database:
        fcntl.lockf(database, fcntl.LOCK_EX)
        assert TraceFile.join(f"/proc/{os.getpid()}/fd/{database.fileno()}") is None
        rival = f"import fcntl; fcntl.lockf(open({database.name!r}, 'a'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
        assert "BlockingIOError" in run_python(rival, check=False).stderr


@isolated(on="none")
def test_a_write_of_another_process_never_lands_after_the_closing_bracket(path):
    def write_late(descriptor, data):
        os.write(far, b"!")
        wait_until(lambda: not trace.is_open)
        time.sleep(0.05)  # Time for a maker that does not wait to get ahead.
        os.write(descriptor, data)

    near, far = os.pipe()
    trace = TraceFile.create(path, {"name": "first"})
    if not (child := os.fork()):
        file._write_all = write_late
        trace.write({"name": "late"})
        os._exit(0)
    os.read(near, 1)
    file._CLOSE_SECONDS = 60
    trace.close()
    os.waitpid(child, 0)
    assert [record["name"] for record in records(path)] == ["first", "late"]


@pytest.mark.parametrize("deed", ["write", "leave"])
@isolated(on="none")
def test_one_guest_does_not_unlock_the_file_for_another_of_its_process(path, deed):
    def write_late(descriptor, data):
        if b"late" in data:
            other.start()
            other.join(0.1)  # Time for a guest that does not wait to get ahead.
            os.write(far, b"!")
            wait_until(lambda: not trace.is_open)
            time.sleep(0.05)
        os.write(descriptor, data)

    near, far = os.pipe()
    trace = TraceFile.create(path, {"name": "first"})
    if not (child := os.fork()):
        file._write_all = write_late
        guests = [TraceFile.join(trace.address) for _ in range(2)]
        deeds = {"write": lambda: guests[1].write({"name": "other"}), "leave": lambda: guests.pop().leave()}
        other = threading.Thread(target=deeds[deed])
        guests[0].write({"name": "late"})
        os._exit(0)
    os.read(near, 1)
    file._CLOSE_SECONDS = 60
    trace.close()
    os.waitpid(child, 0)
    assert [record["name"] for record in records(path)] == ["first", "late"]
