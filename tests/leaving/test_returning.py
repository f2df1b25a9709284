"""A process that is away returns, or ends, when the card has no room for it."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import oakum
from front.common import foreign, marked
from leaving.common import MIB, RUN, SIZE, Program, away, claims, filled, holder
from oakum import _native
from oakum.testing import simulator
from oakum.testing.launch import simulator_folder
from recovery.common import raises, start, wait_until
from service.common import kinds, quietly
from support import driver, isolated

FILL = """
import sys
from support import driver
driver.use(int(sys.argv[1])), driver.allocate(driver.free_memory()), print(0, flush=True), sys.stdin.read()
"""


@isolated(env={"OAKUM_WAIT": "200 ms"})
def test_with_the_card_filled_a_call_waits_and_fails_and_nothing_is_lost():
    events = quietly()
    address = away()
    with filled(leave=4 * MIB):
        assert driver.refusal("cuMemcpyDtoH_v2", ..., address, 4) == 2
        with raises(oakum.OutOfMemory, "Cannot return to cuda:0", "still has it all"):
            oakum.allocate(SIZE)
    assert (driver.read(address, 4), simulator.calls("cuCheckpointProcessRestore")) == (b"kept", 1)
    wait_until(lambda: ("return", "call") in kinds(events))
    assert kinds(events).count(("wait", "no_room")) == 1


@isolated
def test_a_call_that_is_waiting_goes_on_when_there_is_room():
    events = quietly()
    address = away()
    with filled():
        read = start(lambda: (driver.use(), driver.read(address, 4))[1])
        wait_until(lambda: ("wait", "no_room") in kinds(events))
    assert read.result(30) == b"kept"


@isolated
def test_a_restore_that_fails_all_the_same_leaves_the_process_alive():
    events = quietly()
    address = away()
    simulator.fail("cuCheckpointProcessRestore")
    assert [driver.refusal("cuMemcpyDtoH_v2", ..., address, 4) for _ in range(2)] == [46, 46]
    assert driver.refusal("cuCtxSynchronize") == 46
    with raises(oakum.ContextLost, "GPU state is lost", "Save what is on the host"):
        oakum.allocate(SIZE)
    wait_until(lambda: ("lost", "restore_failed") in kinds(events))


@pytest.mark.parametrize("ending", ["exit", "SIGTERM", "SIGINT", "SIGINT while waiting"])
@isolated
def test_it_ends_while_away_with_the_card_full(ending):
    with contextlib.ExitStack() as stack:
        program = holder(stack, "--idle=0.02")
        assert program.ask("take 100") == 0
        program.await_state("away")
        stack.enter_context(filled())
        if "waiting" in ending:
            program.send("check")
            wait_until(lambda: any(each.state.name == "waiting" for each in _native.survey_neighbours()))
        if ending == "exit":
            assert (program.ask("free"), program.finish()) == (0, 0)
        else:
            program.process.send_signal(number := signal.Signals[ending.split()[0]])
            assert program.process.wait(20) == -number


@pytest.mark.parametrize("ending", ["exit", "SIGINT"])
@isolated(env={"OAKUM_WAIT": "10 min"})
def test_it_ends_while_another_thread_waits_for_room(ending):
    code = """
import os, sys, threading
from support import driver
class Model:
    def read(self, refusal=driver.refusal):
        refusal("cuMemcpyDtoH_v2", ..., self.address, 4)
    __del__ = read
driver.use()
model = Model()
model.address = driver.allocate(100 << 20)
print(0, flush=True), input()
threading.Thread(target=driver.free_memory, daemon=True).start()
if sys.stdin.readline():
    model.read()
"""

    def holds_back_sigint():
        with open(f"/proc/{program.pid}/status") as status:
            mask = next(line for line in status if line.startswith("SigBlk")).split()[1]
        return int(mask, 16) != 0

    with contextlib.ExitStack() as stack:
        program = Program(stack, *RUN, "--idle=0.02", "--", sys.executable, "-c", code)
        program.receive(), program.await_state("away")
        stack.enter_context(filled())
        program.send(), wait_until(claims)
        if ending == "exit":
            assert program.finish() == 0
        else:
            program.send(), wait_until(holds_back_sigint)
            program.process.send_signal(signal.SIGINT)
            assert program.process.wait(20) == -signal.SIGINT


@isolated
def test_a_return_needs_nothing_of_a_loader_that_is_waiting_for_it(tmp_path):
    source = """
int cuMemGetInfo_v2(long*, long*), write(int, const char*, long);
__attribute__((constructor)) void start() { long size; write(PIPE, "", 1); cuMemGetInfo_v2(&size, &size); }
"""
    reader, writer = os.pipe()
    flags = [f"-DPIPE={writer}", "-w", f"-L{simulator_folder()}", "-l:libcuda.so.1"]
    library = tmp_path / "library.so"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", *flags, "-o", library], input=source.encode(), check=True
    )
    quietly(), oakum.install()
    waker = ThreadPoolExecutor(1)
    waker.submit(driver.use).result()  # The simulator needs the loader for a thread's first call.
    doomed, dlopen = away(), ctypes.CDLL(None).dlopen
    driver.free(doomed)
    with filled():
        woken = waker.submit(oakum.wake)
        wait_until(claims)
        loaded = start(dlopen, bytes(library), os.RTLD_NOW)
        os.read(reader, 1)
    assert (woken.result(30), loaded.result(30) != 0, simulator.live("bytes")) == (SIZE, True, 0)


@isolated
def test_a_destructor_at_exit_gets_its_data_if_there_is_room_and_never_waits_for_it():
    code = """
import os, sys
from support import driver
class Model:
    def __del__(self, refusal=driver.refusal, write=os.write):
        write(1, b"%d\\n" % refusal("cuMemcpyDtoH_v2", ..., self.address, 4))
driver.use()
model = Model()
model.address = driver.allocate(100 << 20)
print(0, flush=True), sys.stdin.read()
"""
    for is_full, expected in ((False, 0), (True, 4)):
        with contextlib.ExitStack() as stack:
            program = Program(stack, *RUN, "--idle=0.02", "--", sys.executable, "-c", code)
            program.receive(), program.await_state("away")
            stack.enter_context(filled(leave=0 if is_full else 256 * MIB))
            program.process.stdin.close()
            assert (program.process.wait(20), program.receive()) == (0, expected)


@pytest.mark.parametrize("adopt", [False, True])
@isolated(env={"OAKUM_WAIT": "1"})
def test_a_process_that_had_filled_the_card_can_return(adopt):
    oakum.install(adopt=adopt, reserve=0)
    driver.use()
    driver.allocate(256 * MIB - SIZE)
    address = away()
    assert (driver.read(address, 4), driver.free_memory()) == (b"kept", 0)


@pytest.mark.parametrize("first", [0, 1])
@isolated(gpus=2)
def test_a_card_that_fills_while_another_is_waited_for_is_waited_for_again(first):
    def fill(index):
        program = Program(stack, sys.executable, "-c", FILL, index)
        program.receive()
        return program

    def is_waiting_for(index):
        return [each.card for each in claims() if each.state.name == "waiting"] == [_native.card_of(index)]

    quietly()
    oakum.install()
    marked(foreign(1), SIZE, b"here")
    address = away()
    with contextlib.ExitStack() as stack:
        one = fill(first)
        woken = start(oakum.wake)
        wait_until(lambda: is_waiting_for(first))
        other = fill(1 - first)
        one.finish()
        wait_until(lambda: is_waiting_for(1 - first) or woken.done())
        # With a later card in hand, it could deadlock with a process that claims them in order.
        wait_until(lambda: all(each.card <= _native.card_of(1 - first) for each in claims()))
        other.finish()
        assert (woken.result(30), driver.read(address, 4)) == (2 * SIZE, b"kept")
