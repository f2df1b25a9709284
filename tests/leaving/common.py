"""Other processes on the same card, which take their orders from a test."""

import contextlib
import json
import os
import pathlib
import subprocess
import sys

import oakum
from oakum import _native
from oakum.devices import machine, nvml
from service.models import gpu_array
from support import driver
from support.driver import wait_until

MIB = 1 << 20
SIZE = 8 * MIB
PROGRAMS = pathlib.Path(__file__).parent / "programs"
RUN = [sys.executable, "-m", "oakum", "run"]


class Program:
    """It answers each line with one of JSON."""

    def __init__(self, stack, *command, env=None):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        self.process = stack.enter_context(subprocess.Popen(list(map(str, command)), env=env, **pipes))
        self.pid = self.process.pid
        stack.callback(self.process.kill)

    def send(self, line="step"):
        print(line, file=self.process.stdin, flush=True)

    def receive(self):
        line = self.process.stdout.readline()
        assert line, f"{self.process.args} ended with status {self.process.wait()}"
        return json.loads(line)

    def ask(self, line="step"):
        self.send(line)
        return self.receive()

    def finish(self):
        self.process.stdin.close()
        return self.process.wait(60)

    @property
    def state(self):
        """As its neighbours know it."""
        found = [each for each in _native.survey_neighbours() if each.pid == self.pid]
        return next((each.state.name for each in found if each.role.name == "program"), None)

    def await_state(self, state):
        wait_until(lambda: self.state == state)


def holder(stack, *flags):
    """A program on the bare driver, under ``oakum run``."""
    return Program(stack, *RUN, *flags, "--", sys.executable, PROGRAMS / "holder.py")


@contextlib.contextmanager
def filled(leave=0):
    """A process that is no neighbour takes the card."""
    with contextlib.ExitStack() as stack:
        code = f"from oakum.testing import hog\nwith hog(leave={leave!r}): print(0, flush=True), input()"
        other = Program(stack, sys.executable, "-c", code)
        other.receive()
        yield
        other.send()
        assert other.finish() == 0


def on_the_card():
    return {each.pid: each.size for each in nvml.processes(machine.describe().cards[0].uuid)}


def free_memory():
    return nvml.free_memory(machine.describe().cards[0].uuid)


def claims():
    return [each for each in _native.survey_neighbours() if each.state.name in ("waiting", "taking")]


def away(size=SIZE, **options):
    """Returns the address of some data, once the process has left with it."""
    oakum.install(**options)
    driver.use()
    driver.write(address := driver.allocate(size), b"kept")
    assert oakum.sleep(context=True).stayed is None
    assert _native.is_away()
    return address


def counter(size, shared=0):
    """A model whose answer is its pid, how often it has been called, and its weights' mark."""

    def load(device):
        def build():
            array = gpu_array(device, shared)
            driver.write(array.data.ptr + shared - 4, os.getpid().to_bytes(4))
            return array

        weights, state = oakum.shared_weights(build) if shared else None, driver.allocate(size)
        driver.write(state, bytes(4))

        def count():
            driver.write(state, (calls := int.from_bytes(driver.read(state, 4)) + 1).to_bytes(4))
            return (
                os.getpid(),
                calls,
                shared and int.from_bytes(driver.read(weights.data.ptr + shared - 4, 4)),
            )

        return count

    return load
