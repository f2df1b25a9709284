"""A process leaves the card, by ``idle`` or by ``sleep(context=True)``, and any use brings it back."""

import contextlib
import ctypes
import json
import os
import random
import shutil
import subprocess
import sys
import threading
import time

import pytest

import oakum
from front.common import foreign, has_mark, marked, ok, take
from leaving.common import MIB, PROGRAMS, RUN, SIZE, Program, away, free_memory, holder
from oakum import _native
from oakum.testing import simulator
from oakum.testing.launch import simulator_folder
from recovery.common import occupied, raises, start, wait_until
from service.common import descriptors, kinds, quietly
from support import driver, isolated, run_python


def stays():
    began = time.monotonic()
    wait_until(lambda: _native.is_away() or _native.survey_neighbours()[0].quiet_since > began + 0.3)
    return not _native.is_away()


@pytest.mark.parametrize("adopt", [False, True])
@isolated(gpus=2)
def test_a_quiet_process_holds_nothing_and_its_next_call_finds_everything(adopt):
    events = quietly()
    oakum.install(idle="50 ms", adopt=adopt)
    addresses = [marked(foreign(index), SIZE, b"here") for index in (0, 1)]
    buffer = oakum.allocate(SIZE, 0)
    buffer.write(b"pool")
    for _ in range(2):
        wait_until(_native.is_away)
        assert (simulator.live("contexts"), _native.free_on_card(_native.card_of(1))) == (2, 256 * MIB)
        assert has_mark(addresses[1], SIZE, b"here")
        assert buffer.read(4) == b"pool"
    wait_until(lambda: ("return", "call") in kinds(events))
    assert {kind for kind, _ in kinds(events)} == {"leave", "return"}


@pytest.mark.parametrize(
    "route", ["export", "lookup", "private table", "nvml", "pool", "guard", "wake", "thread"]
)
@isolated
def test_every_way_to_the_driver_brings_it_back(route):
    import pynvml

    oakum.install()
    cuda, buffer = foreign(), oakum.allocate(8)
    table = ctypes.cast(
        driver.get("cuGetExportTable", ..., b"oakum-simulator"), ctypes.POINTER(ctypes.c_void_p)
    )
    private = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(table[1])
    address = away()
    uses = {
        "export": lambda: driver.read(address, 1),
        "lookup": lambda: ok(cuda.cuMemsetD8(address + 8, 0, 1)),
        "private table": lambda: private(ctypes.byref(ctypes.c_int())),
        "nvml": pynvml.nvmlInit,
        "pool": buffer.read,
        "guard": oakum.guard(lambda: None),
        "wake": oakum.wake,
        "thread": lambda: start(lambda: (driver.use(), driver.read(address, 1))).result(30),
    }
    uses[route]()
    assert not _native.is_away()
    assert driver.read(address, 4) == b"kept"


@pytest.mark.parametrize("link", [[], ["-Wl,-z,lazy"], ["-Wl,-z,now"], ["-Wl,-z,now", "-fno-plt"]])
@isolated
def test_a_c_program_does_however_it_is_linked(link, tmp_path):
    linked = [*link, "-DLINKED", f"-L{simulator_folder()}", "-l:libcuda.so.1", "-Wl,--allow-shlib-undefined"]
    source = PROGRAMS.parents[1] / "front" / "programs" / "foreign.c"
    subprocess.run(["cc", source, *(linked if link else []), "-ldl", "-o", tmp_path / "c"], check=True)
    with contextlib.ExitStack() as stack:
        program = Program(stack, *RUN, "--idle=0.02", "--", tmp_path / "c", 100, "wait", 8, "info")
        assert program.receive() == 0
        program.await_state("away")
        assert free_memory() == 256 * MIB
        assert program.process.communicate("\n", 30)[0].split()[-2:] == ["0", "148/256"]


@isolated
def test_a_program_that_can_never_sleep_gets_the_drivers_own_functions():
    code = """
import ctypes, json
driver, info = ctypes.CDLL("libcuda.so.1"), (ctypes.c_char_p * 4)()
found = ctypes.c_void_p()
driver.cuGetProcAddress_v2(b"cuLaunchKernel", ctypes.byref(found), 12000, ctypes.c_uint64(0), None)
for function in (found, driver.cuLaunchKernel):
    ctypes.CDLL(None).dladdr(function, info)
    print(info[0].decode().rpartition("/")[2])
"""
    for flag, library in (("--limit=1GiB", "liboakum-next.so"), ("--idle=5m", "liboakum.so")):
        done = subprocess.run([*RUN, flag, "--", sys.executable, "-c", code], capture_output=True, text=True)
        assert done.stdout.split() == [library] * 2, done.stderr


@isolated(on=("simulator", "gpu"))
def test_polling_is_quiet_and_brings_nothing_back():
    oakum.install(idle=0.1)
    driver.use()
    context, stream, event = driver.get("cuCtxGetCurrent", ...), driver.create_stream(), driver.record_event()
    polls, stop = [], threading.Event()

    def poll():
        while not stop.is_set():
            driver.call("cuCtxSetCurrent", context)
            assert (driver.get("cuStreamIsCapturing", stream, ...), driver.current_device()) == (0, 0)
            assert driver.status("cuStreamQuery", stream) == driver.status("cuEventQuery", event) == 0
            assert driver.get("cuCtxGetCurrent", ...) == context
            assert [
                driver.get("cuDevicePrimaryCtxGetState", 0, ..., ...)[1],
                driver.get("cuCtxGetDevice_v2", ..., None),
            ] == [1, 0]
            polls.append(_native.is_away())
            time.sleep(0.001)
        return driver.allocate(4)

    poller = start(poll)
    wait_until(lambda: polls[-100:] == [True] * 100 or poller.done())
    assert ctypes.string_at(driver.get("cuGetErrorName", 2, ...)) == b"CUDA_ERROR_OUT_OF_MEMORY"
    assert _native.is_away()
    stop.set()
    assert poller.result(30)


@isolated
def test_a_context_chosen_while_away_is_current_after_the_return():
    oakum.install()
    context = driver.retain()
    address = away()
    read = start(
        lambda: (driver.call("cuCtxSetCurrent", context), _native.is_away(), driver.read(address, 4))
    )
    assert read.result(30) == (None, True, b"kept")


@isolated
def test_oakums_own_asking_neither_keeps_it_nor_brings_it_back(tmp_path):
    from prometheus_client import CollectorRegistry, generate_latest

    from oakum.integrations import prometheus

    oakum.install(idle=0.1)
    marked(foreign(), SIZE, b"here")
    registry = CollectorRegistry()
    registry.register(prometheus.Collector())

    def ask():
        oakum.empty_cache(), oakum.gpu().memory(), generate_latest(registry), oakum.gpus()
        return oakum.report().as_dict()["cuda:0"]

    with oakum.record(tmp_path / "trace.json"):
        wait_until(lambda: ask() and _native.is_away())
        calls = simulator.calls()
        assert (ask()["asleep"], "has left" in ask()["note"], oakum.gpu().memory().free) == (
            True,
            True,
            256 * MIB,
        )
    assert (simulator.calls(), oakum.sleep().parked, oakum.sleep(context=True).parked) == (calls, 0, 0)


@isolated
def test_queued_work_and_a_capture_are_not_quiet():
    oakum.install(idle=0.05)
    address, stream = marked(foreign(), SIZE, b"----"), driver.create_stream()

    with simulator.hold(stream):
        driver.fill(address, ord("q"), 2, stream)
        assert stays()
    with driver.Graph(stream) as graph:
        driver.copy(address + 2, address, 2, stream)
        assert stays()
        with raises(oakum.InUse, "captur"):
            oakum.sleep(context=True)
    wait_until(_native.is_away)
    graph.launch()
    assert driver.read(address, 4) == b"qqqq"


@isolated
def test_work_that_is_queued_just_as_it_leaves_is_not_forgotten():
    gates = []

    def queue_work(note_trimmed=_native.note_trimmed):
        if not gates:
            driver.use()
            gates.append(simulator.hold(stream))
            driver.fill(address, ord("q"), 4, stream)
        note_trimmed()

    oakum.install()
    address, stream = marked(foreign(), SIZE, b"----"), driver.create_stream()
    _native.note_trimmed = queue_work  # It runs after the watcher's last look, and before it leaves.
    oakum.install(idle=0.05)
    wait_until(lambda: gates)
    with gates[0]:
        assert (stays(), simulator.waiters()) == (True, 0)
    wait_until(_native.is_away)
    assert driver.read(address, 4) == b"qqqq"


@pytest.mark.parametrize("ending", ["cuStreamDestroy_v2", "cuDevicePrimaryCtxReset_v2"])
@isolated
def test_a_capture_that_ends_with_its_stream_no_longer_keeps_it(ending):
    oakum.install()
    driver.use()
    driver.call("cuStreamBeginCapture_v2", stream := driver.create_stream(), driver.GLOBAL)
    driver.call(ending, stream if "Stream" in ending else 0)
    away()


@isolated
def test_it_does_not_leave_during_a_guarded_call_unless_it_is_idle():
    oakum.install()
    driver.use()
    with occupied(), raises(oakum.InUse, "guarded call"):
        oakum.sleep(context=True)


@pytest.mark.parametrize("adopt", [False, True])
@isolated
def test_what_is_freed_while_away_is_freed_at_the_return(adopt):
    oakum.install(adopt=adopt)
    driver.use()
    doomed, stream = driver.allocate(100 * MIB), driver.create_stream()
    address = away()
    driver.free(doomed), driver.destroy_stream(stream)
    assert _native.is_away()
    assert driver.read(address, 4) == b"kept"
    oakum.empty_cache()
    assert (simulator.live("bytes"), simulator.live("streams")) == (SIZE, 0)


@isolated(gpus=2)
def test_after_a_plain_sleep_any_use_of_that_gpu_wakes_it():
    oakum.install(adopt=True)
    first, second = (marked(foreign(index), SIZE, b"here") for index in (0, 1))
    oakum.sleep(0)
    assert has_mark(second, SIZE, b"here")
    assert simulator.live("bytes", 0) == 0
    driver.refusal("cuMemcpyDtoD_v2", second + 4, first, 4)  # The simulator has no copies between GPUs.
    assert simulator.live("bytes", 0) == SIZE
    oakum.sleep(1)
    driver.fill(second, ord("t"), 1)
    assert driver.read(second, 4) == b"tere"


@pytest.mark.parametrize("obstacle", ["managed", "shares", "host memory"])
@isolated
def test_it_stays_if_the_return_is_in_doubt_parks_what_it_can_and_says_why_once(obstacle):
    events = quietly()
    oakum.install(idle=0.02)
    cuda, buffer = foreign(), oakum.allocate(SIZE)
    with simulator.hold():  # It must not leave before it has the obstacle.
        if obstacle == "managed":
            _, give_back = take(cuda, "managed", MIB)
        elif obstacle == "shares":
            ok(cuda.cuIpcGetMemHandle(ok(cuda.cuMemAlloc(MIB))))
        else:
            driver.get("cuMemCreate", ..., driver.PAGE, (ctypes.c_int * 8)(1, 0, 3, 0), 0)
    for _ in range(3):
        buffer.write(b"kept")
        wait_until(lambda: _native.is_asleep(0))
    assert obstacle in next(event.details["text"] for event in events if event.kind == "stay")
    assert (kinds(events).count(("stay", "cannot_leave")), simulator.calls("cuCheckpointProcessLock")) == (
        1,
        0,
    )
    assert obstacle in str(oakum.sleep(context=True))
    if obstacle == "managed":
        give_back()
        assert buffer.read(4) == b"kept"
        wait_until(_native.is_away)


@isolated(driver="old")
def test_without_checkpoints_it_does_what_sleep_can():
    events = quietly()
    oakum.install(idle=0.02, adopt=True)
    address = marked(foreign(), SIZE, b"here")
    wait_until(lambda: events)
    assert ("570" in events[0].details["text"], simulator.live("bytes")) == (True, 0)
    assert has_mark(address, SIZE, b"here")


@pytest.mark.parametrize(("flags", "words"), [((), "leaves the card"), (("old",), "keeps its context")])
def test_the_doctor_tells_which_it_will_be(flags, words):
    assert words in run_python(["-m", "oakum", "doctor"], gpus=1, driver=flags).stdout


@pytest.mark.skipif(
    not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode,
    reason="needs a mount namespace",
)
@isolated
def test_a_containers_memory_limit_keeps_it_on_the_card(tmp_path):
    files = {
        "memory.max": 1000 * MIB,
        "memory.current": 900 * MIB,
        "memory.stat": f"inactive_file {50 * MIB}",
    }
    files |= {"memory/memory.limit_in_bytes": 1000 * MIB, "memory/memory.usage_in_bytes": 850 * MIB}
    (tmp_path / "memory").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(f"{text}\n")
    code = "import oakum; kept = oakum.allocate(8); print(oakum.sleep(context=True).stayed)"
    script = 'mount --bind "$1" /sys/fs/cgroup && shift && OAKUM_SIMULATOR_LEDGER=$0 exec "$@"'
    (ledger := tmp_path / "ledger").touch()
    command = ["unshare", "-rm", "sh", "-c", script, ledger, tmp_path, sys.executable, "-c", code]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "of host memory, and 150.0 MiB is available" in done.stdout, done.stderr


@isolated
def test_idle_comes_too_late_once_a_library_has_used_the_driver():
    quietly()
    driver.use()
    with raises(oakum.Unavailable, "too late for idle"):
        oakum.install(idle=60)
    assert "before oakum.install()" in oakum.sleep(context=True).stayed


@pytest.mark.parametrize("value", [0, -1, True, "soon", "5 parsecs", float("nan"), ""])
def test_a_bad_idle_is_refused(value):
    with pytest.raises(ValueError, match="idle must be"):
        oakum.install(idle=value)


@isolated
def test_a_checkpoint_that_fails_is_not_tried_again():
    quietly()
    oakum.install()
    address = marked(foreign(), SIZE, b"here")
    simulator.fail("cuCheckpointProcessCheckpoint", error=801)
    assert all("refused its checkpoint" in oakum.sleep(context=True).stayed for _ in range(2))
    assert (has_mark(address, SIZE, b"here"), simulator.calls("cuCheckpointProcessLock")) == (True, 1)


@isolated(on=("simulator", "gpu"))
def test_a_fork_while_away_leaves_the_parent_whole():
    import warnings

    address = away()
    with warnings.catch_warnings(action="ignore"):
        if (child := os.fork()) == 0:
            os._exit(driver.refusal("cuMemcpyDtoH_v2", ..., address, 4))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
    assert (_native.is_away(), driver.read(address, 4)) == (True, b"kept")


@isolated
def test_the_report_and_the_timeline_show_the_absences(tmp_path):
    with contextlib.ExitStack() as stack, open(tmp_path / "errors", "w+") as errors:
        os.dup2(errors.fileno(), 2)
        program = holder(stack, "--idle=0.02", "--report", "--record", tmp_path / "trace.json")
        program.ask("take 8")
        wait_until(lambda: [each.state.name for each in _native.survey_neighbours()] == ["away"])
        program.send("busy 0.01")
        assert program.finish() == 0
    assert "and returned once, the slowest in" in (tmp_path / "errors").read_text()
    names = [record["name"] for record in json.loads((tmp_path / "trace.json").read_text())]
    assert [name for name in names if ": " in name][:2] == ["leave: idle", "return: call"]


def cycle(count, seed):
    """Threads call at random moments around each leaving. Returns what the process then holds."""
    import logging

    logging.getLogger("oakum").setLevel(logging.ERROR)
    done, turn = threading.Event(), threading.Barrier(4, action=lambda: left >= count and done.set())
    left = 0

    def call(source):
        driver.use()
        address, stream, value = driver.allocate(4), driver.create_stream(), 0
        driver.write(address, value.to_bytes(4))
        while turn.wait(60) >= 0 and not done.is_set():
            time.sleep(source.random() * 0.001)
            driver.call("cuStreamQuery", stream)
            assert int.from_bytes(driver.read(address, 4)) == value
            driver.write(address, (value := source.getrandbits(32)).to_bytes(4))
        driver.free(address), driver.destroy_stream(stream)

    callers = [start(call, random.Random(seed + number)) for number in range(3)]
    for caller in callers:
        caller.add_done_callback(lambda ended: ended.exception() and turn.abort())
    with contextlib.suppress(threading.BrokenBarrierError):
        while turn.wait(60) >= 0 and not done.is_set():
            size, obstacle = _native.leave_card("requested")
            assert not obstacle
            left += bool(size)
            print(left, end=" ", file=sys.stderr, flush=True)  # Tells a slow run from a hang.
    for caller in callers:
        caller.result(60)
    oakum.wake()
    with open("/proc/self/statm") as sizes:
        return len(descriptors()), int(sizes.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.timeout(900)
@isolated(on=("simulator", "gpu"), timeout=880)
def test_many_cycles_with_racing_threads_give_no_hang_no_wrong_answer_and_no_growth(machine):
    count = int(os.environ.get("TEST_CYCLES", 500 if machine == "simulator" else 10))
    oakum.install()
    driver.use()
    before, after = cycle(count // 5, 0), cycle(count - count // 5, 10)
    print(f"{count} cycles. Descriptors and bytes after a fifth of them: {before}; after all: {after}")
    assert after[0] == before[0]
    assert after[1] - before[1] < (2 if machine == "simulator" else 32) * MIB


@isolated
def test_a_capture_in_a_context_of_its_own_keeps_it_too():
    oakum.install()
    driver.call("cuInit", 0)
    driver.get("cuCtxCreate_v2", ..., 0, 0)
    driver.allocate(SIZE)
    with driver.Graph(driver.create_stream()), raises(oakum.InUse, "captur"):
        _native.leave_card("requested")
    assert oakum.sleep(context=True).parked == SIZE


@isolated
def test_changing_settings_never_deadlocks_with_leaving_or_with_a_neighbours_message():
    quietly()
    oakum.install(idle=0.002)
    kept, done = oakum.allocate(SIZE), threading.Event()

    def configure():
        while not done.is_set():
            oakum.configure(reserve="1%")

    changing = start(configure)
    for _ in range(20):
        wait_until(_native.is_away)
        _native.survey_neighbours()
        oakum.allocate(3 * kept.size)
    done.set()
    changing.result(30)
