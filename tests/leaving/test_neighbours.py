"""Programs on one card make room for each other."""

import contextlib
import json
import os
import pathlib
import random
import shutil
import signal
import subprocess
import sys

import pytest

import oakum
from front.common import ROUTES, foreign, take
from leaving.common import MIB, RUN, Program, away, claims, filled, free_memory, holder
from oakum import _native
from oakum.testing import simulator
from recovery.common import raises, start, steps
from service.common import kinds, quietly
from service.models import gpu_array
from support import driver, isolated
from support.driver import wait_until

OUT_OF_MEMORY = 2
USUAL_CONTEXT = 16  # MiB, on a card of 256.


def settled(stack, size, *flags):
    program = holder(stack, *flags)
    assert program.ask(f"take {size}") == 0
    return program


def ps():
    done = subprocess.run([sys.executable, "-m", "oakum", "ps", "--json"], capture_output=True, check=True)
    return json.loads(done.stdout)[0]


@pytest.mark.parametrize("route", ["pool", "wake", "return", *sorted(set(ROUTES) - {"managed"})])
@isolated
def test_a_full_card_leads_to_the_neighbours_wherever_it_is_met(route):
    events = quietly()
    oakum.install(adopt=route == "pool")
    if route in ("wake", "return"):
        buffer = oakum.allocate(100 * MIB)
        oakum.sleep(context=route == "return")
    with contextlib.ExitStack() as stack:
        other = settled(stack, 200, "--idle=needed")
        if route == "pool":
            buffer = oakum.allocate(100 * MIB)
        elif route in ROUTES:
            code, give_back = take(foreign(), route, 100 * MIB)
            assert code == 0
        else:
            buffer.write(b"back")
        assert other.state == "away"
        give_back() if route in ROUTES else buffer.free()
        oakum.empty_cache()
        assert other.ask("check") == 0
    if route not in ROUTES:
        wait_until(lambda: ("make_room", "neighbour") in kinds(events))


@isolated
def test_the_guard_asks_for_a_library_that_came_first_before_it_splits():
    events = quietly()
    driver.use()

    @oakum.guard(split="items")
    def work(items):
        if driver.free_memory() < len(items) * 50 * MIB:
            raise RuntimeError("CUDA out of memory. Tried to allocate 100.00 MiB.")
        return items

    with contextlib.ExitStack() as stack:
        other = settled(stack, 200, "--idle=needed")
        assert (work([1, 2]), other.state, steps(events)) == ([1, 2], "away", ["empty_cache", "neighbours"])


@isolated
def test_nobody_leaves_for_a_limit_or_for_what_could_not_fit_and_the_error_names_the_holders():
    quietly()
    with contextlib.ExitStack() as stack:
        movable, fixed = settled(stack, 100, "--idle=needed"), settled(stack, 100)
        with raises(
            oakum.OutOfMemory, f'"python holder.py" (pid {fixed.pid}) holds 100.0 MiB', "no idle setting"
        ):
            oakum.allocate(200 * MIB)
        with raises(oakum.OutOfMemory, f"(pid {movable.pid})"):
            oakum.guard(lambda: oakum.allocate(200 * MIB))()
        oakum.configure(limit="120MiB")
        kept = oakum.allocate(40 * MIB)
        with raises(oakum.OutOfMemory, "limit"):
            oakum.guard(lambda: oakum.allocate(100 * MIB))()
        assert (movable.state, fixed.state, kept.size) == ("present", "present", 40 * MIB)


@isolated
def test_a_cache_goes_before_anybody_does():
    code = "import oakum; oakum.install(idle='needed'); kept = oakum.allocate(8); oakum.allocate('200MiB')"
    with contextlib.ExitStack() as stack:
        other = Program(stack, sys.executable, "-c", f"{code}; print(0, flush=True); input()")
        other.receive()
        assert (oakum.allocate(100 * MIB).size, other.state) == (100 * MIB, "present")


@isolated(env={"OAKUM_WAIT": "1"})
def test_a_program_leaves_only_when_it_is_quiet():
    with contextlib.ExitStack() as stack:
        other = settled(stack, 200, "--idle=needed")
        other.send("busy 600")
        with raises(oakum.OutOfMemory, "stays because it is busy"):
            oakum.allocate(100 * MIB)
        assert other.state == "present"


@isolated
def test_two_that_each_need_the_other_to_leave_both_get_their_memory():
    with contextlib.ExitStack() as stack:
        pair = [settled(stack, 100, "--idle=needed") for _ in range(2)]
        for order in ("take 100", "check", "check"):
            for program in pair:
                program.send(order)
            assert [program.receive() for program in pair] == [0, 0]


@isolated
def test_two_that_return_at_once_never_race_for_the_same_room():
    with contextlib.ExitStack() as stack:
        pair = [settled(stack, 200, "--idle=0.01") for _ in range(2)]
        for _ in range(10):
            for program in pair:
                program.await_state("away")
            for program in pair:
                program.send("check")
            assert [program.receive() for program in pair] == [0, 0]


@isolated
def test_room_that_is_being_taken_is_kept_from_other_allocations():
    away(size=MIB)
    with contextlib.ExitStack() as stack:
        other = settled(stack, 2)
        with _native.Arrival(0, 200 * MIB, follows=False):
            assert other.ask("take 20") == 0
            other.send("take 100")
            wait_until(lambda: any(each.state.name == "waiting" for each in _native.survey_neighbours()))
            driver.allocate(200 * MIB)
        assert other.receive() == OUT_OF_MEMORY


@isolated
def test_the_other_workers_of_a_service_wait_for_a_restore_and_then_have_its_room():
    code = """
import oakum
from oakum import _native
_native.join_service(7, "service"), oakum.allocate(8), print(0, flush=True), input()
oakum.allocate(100 << 20), print(0)
"""
    _native.join_service(7, "service")
    away(size=MIB)
    with contextlib.ExitStack() as stack:
        (sibling := Program(stack, sys.executable, "-c", code)).receive()
        with _native.Arrival(0, 200 * MIB, follows=False):
            sibling.send()
            wait_until(lambda: [each for each in claims() if each.state.name == "waiting"])
        assert sibling.receive() == 0


@isolated
def test_it_is_kept_from_a_new_programs_context_which_is_then_tried_however_little_is_left():
    away(size=MIB)
    with contextlib.ExitStack() as stack:
        with _native.Arrival(0, 240 * MIB, follows=False):
            (new := holder(stack)).send("take 1")
            wait_until(lambda: any(each.state.name == "waiting" for each in _native.survey_neighbours()))
            driver.allocate(240 * MIB)
        assert new.receive() == 0


@pytest.mark.parametrize("adopt", [False, True])
@isolated(driver="wsl")
def test_those_that_leave_at_once_do_not_take_each_others_memory_for_their_own(adopt):
    code = f"""
import sys, oakum
from support import driver
oakum.install(adopt={adopt}), driver.use(), driver.allocate(60 << 20), print(0, flush=True)
for line in sys.stdin:
    print(oakum.wake() if "wake" in line else oakum.sleep(context=True).parked >> 20, flush=True)
"""
    with contextlib.ExitStack() as stack:
        programs, sizes = [Program(stack, sys.executable, "-c", code) for _ in range(3)], []
        assert [program.receive() for program in programs] == [0, 0, 0]
        for _ in range(30):
            for program in programs:
                program.send("leave")
            sizes += [program.receive() for program in programs]
            assert 60 <= min(sizes) <= max(sizes) <= 60 + USUAL_CONTEXT
            assert all(program.ask("wake") for program in programs)


@isolated(driver="wsl", gpus=2)
def test_a_context_that_seems_to_free_nothing_still_claims_its_room():
    oakum.install()
    driver.use(0), driver.use(1)
    with filled(leave=100 * MIB):
        assert oakum.sleep(context=True).parked == USUAL_CONTEXT * MIB


@isolated
def test_a_stopped_neighbour_costs_a_short_wait_and_a_killed_one_none():
    with contextlib.ExitStack() as stack:
        stopped, other = (settled(stack, 100, "--idle=needed") for _ in range(2))
        stopped.process.send_signal(signal.SIGSTOP)
        kept = oakum.allocate(100 * MIB)
        assert other.state == "away"
        with raises(oakum.OutOfMemory, "does not answer"):
            oakum.allocate(100 * MIB)
        stopped.process.kill(), stopped.process.wait()
        assert (oakum.allocate(100 * MIB).size, stopped.state) == (kept.size, None)


@isolated(driver="wsl")
def test_it_works_where_nvml_tells_no_processs_size():
    with contextlib.ExitStack() as stack:
        first, second = (settled(stack, 200, "--idle=needed") for _ in range(2))
        assert (first.ask("check"), second.ask("check"), first.state) == (0, 0, "away")


@isolated
def test_a_program_that_meets_no_shortage_reads_no_folder_and_asks_no_nvml():
    oakum.install()
    driver.use()
    driver.allocate(MIB)

    def reads():
        return pathlib.Path("/proc/thread-self/io").read_text().split("syscr:")[1].split()[0]

    def cost(allocate):
        before, calls = int(reads()), simulator.calls("cuMemAlloc")
        allocate()
        return int(reads()) - before, simulator.calls("cuMemAlloc") - calls

    alone = cost(lambda: driver.allocate(MIB))
    with contextlib.ExitStack() as stack:
        settled(stack, 8, "--idle=needed")
        assert cost(lambda: driver.allocate(MIB)) == alone


@isolated
def test_the_folder_is_private_comes_back_after_a_cleaner_and_may_hold_anything():
    import fcntl

    folder = pathlib.Path(os.environ["OAKUM_NEIGHBOURS"])
    with contextlib.ExitStack() as stack:
        other = settled(stack, 200, "--idle=needed")
        shutil.rmtree(folder)
        other.await_state("present")
        assert folder.stat().st_mode & 0o777 == 0o700
        (real,) = folder.glob("*.entries2")
        (folder / "dead.entries2").write_bytes(real.read_bytes())
        (folder / "folder.entries2").mkdir()
        (folder / "notes.txt").write_text("mine")
        os.mkfifo(folder / "pipe.entries2")
        garbled = stack.enter_context(open(folder / "garbled.entries2", "wb", buffering=0))
        garbled.write(random.Random(0).randbytes(5000)), fcntl.flock(garbled, fcntl.LOCK_EX)
        assert [each["pid"] for each in ps()["neighbours"]] == [other.pid]
        assert oakum.allocate(100 * MIB).size == 100 * MIB
        assert [(folder / name).exists() for name in ("dead.entries2", "notes.txt")] == [False, True]


@isolated
def test_a_folder_that_others_can_open_is_not_used(tmp_path):
    tmp_path.chmod(0o777)
    os.environ["OAKUM_NEIGHBOURS"] = str(tmp_path)
    command = [*RUN, "--idle=needed", "--", sys.executable, "-c", "import oakum; oakum.allocate(8)"]
    for each, status in ((command, 0), ([sys.executable, "-m", "oakum", "ps"], 1)):
        done = subprocess.run(each, capture_output=True, text=True)
        assert (done.returncode, "only this user can open" in done.stderr) == (status, True), done.stderr
    assert not list(tmp_path.iterdir())


@isolated
def test_ps_shows_programs_services_and_what_others_hold():
    def load(device):
        kept = oakum.shared_weights(lambda: gpu_array(device, 20 * MIB)), oakum.allocate(10 * MIB)
        return lambda: len(kept)

    with contextlib.ExitStack() as stack, oakum.Service(load, standby=1, idle=300) as service:
        service.wait_ready()
        gone, here = settled(stack, 60, "--idle=0.01"), settled(stack, 30)
        gone.await_state("away")
        stack.enter_context(filled(leave=86 * MIB))
        card = ps()
        rows = [
            (each["kind"], each["state"], each["on_card"] >> 20, each["on_host"] >> 20)
            for each in card["neighbours"]
        ]
        assert rows == [
            ("service", "present", 40, 0),
            ("program", "present", 30, 0),
            ("program", "away", 0, 60),
        ]
        assert (card["others"], card["free"], free_memory()) == (100 * MIB, 86 * MIB, 86 * MIB)
        table = subprocess.check_output(
            [sys.executable, "-m", "oakum", "ps"], text=True, env=os.environ | {"COLUMNS": "200"}
        )
        assert all(
            words in table for words in (str(here.pid), "python holder.py", "100.0 MiB held by others")
        )


@isolated(env={"OAKUM_WAIT": "3"}, timeout=250)
def test_a_dozen_neighbours_some_killed_or_stopped_never_hang_or_lose_data():
    def live(number):
        source, codes = random.Random(number), []
        with contextlib.ExitStack() as own:
            program = settled_or_refused(own, source)
            for _ in range(int(os.environ.get("TEST_CYCLES", 8))):
                program.send(source.choice(["check", "check", "busy 0.05", "take 2"]))
                trouble = source.random()
                if trouble < 0.1:
                    program.process.kill()
                    program = settled_or_refused(own, source)
                    continue
                if trouble < 0.2:
                    program.process.send_signal(signal.SIGSTOP)
                    fixed_answers.append(fixed.state)  # Asking waits a while for the stopped one.
                    program.process.send_signal(signal.SIGCONT)
                codes.append(program.receive())
            assert program.finish() == 0
        return codes

    def settled_or_refused(own, source):
        program = holder(own, f"--idle={source.choice(['needed', '0.01', '0.1'])}")
        assert program.ask(f"take {source.randrange(20, 90)}") in (0, OUT_OF_MEMORY)
        return program

    with contextlib.ExitStack() as stack:
        fixed, fixed_answers = settled(stack, 40), []
        codes = [code for each in [start(live, number) for number in range(11)] for code in each.result(200)]
        assert set(codes) <= {0, OUT_OF_MEMORY}
        assert codes.count(0) > 0.8 * len(codes)
        assert (set(fixed_answers), fixed.ask("check"), free_memory()) == ({"present"}, 0, 216 * MIB)


@isolated(gpus=2)
def test_a_neighbour_is_known_from_its_first_moment_on_each_gpu():
    steps = (
        "driver.call('cuInit', 0); driver.get('cuDeviceTotalMem_v2', ..., 1); driver.use(0); driver.use(1)"
    )
    code = f"from support import driver; {steps}; driver.allocate(200 << 20); print(0, flush=True); input()"
    oakum.allocate(8, 1)
    with contextlib.ExitStack() as stack:
        Program(stack, *RUN, "--idle=needed", "--", sys.executable, "-c", code).receive()
        assert oakum.allocate(100 * MIB, 1).size == 100 * MIB


@isolated
def test_pytorch_and_cupy_get_a_first_refusal_on_which_to_empty_their_own_caches(tmp_path):
    import ctypes

    (folder := tmp_path / "site-packages" / "cupy").mkdir(parents=True)
    source = "int take(int (*allocate)(void*, long), long size) { long at; return -allocate(&at, size); }"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", folder / "pool.so"], input=source.encode(), check=True
    )
    oakum.install()
    driver.use()
    with contextlib.ExitStack() as stack:
        other, library = settled(stack, 200, "--idle=needed"), ctypes.CDLL(folder / "pool.so")
        codes = [-library.take(driver.library().cuMemAlloc_v2, 100 * MIB) for _ in range(2)]
        assert (codes, other.state) == ([OUT_OF_MEMORY, 0], "away")
