"""What the service's tests load. Workers import this, so it must stay light."""

import ctypes
import os
import resource
import signal
import time
from pathlib import Path

import oakum


def call(device):
    """Each request is a function to run in the worker, and its arguments."""
    return lambda function, *args, **kwargs: function(*args, **kwargs)


def echo(device):
    return lambda value=None: value


def whereabouts():
    return os.getpid(), str(oakum.current())


def die(how):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if how == "segfault":
        ctypes.string_at(0)
    elif how == "abort":
        os.abort()
    elif how == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif how == "exit":
        raise SystemExit(3)
    elif how == "hang":
        time.sleep(600)
    elif how == "stall":
        oakum_testing().stall(600)
    elif how == "fault":
        oakum_testing().fault()
    elif how == "out_of_memory":
        oakum.allocate(1 << 39)
    raise AssertionError(f"It survived {how}.")


def oakum_testing():
    import oakum.testing

    return oakum.testing


def gpu_array(device, size):
    """64 at each byte, on either device."""
    import numpy

    if device.type == "cpu":
        return numpy.full(size, 64, "u1")
    import cupy

    buffer = oakum.allocate(size)
    buffer.write(b"@" * size)
    memory = cupy.cuda.UnownedMemory(buffer.ptr, size, buffer, device.index)
    return cupy.ndarray(size, "u1", cupy.cuda.MemoryPointer(memory, 0))


def tally(path, line="ran"):
    """Appends a line, and returns its number, whatever other processes append meanwhile."""
    with open(path, "ab", buffering=0) as file:
        file.write(f"{line}\n".encode())
        return Path(path).read_bytes().count(b"\n", 0, file.tell())


def lines(path):
    return Path(path).read_text().splitlines() if os.path.exists(path) else []


class Gate:
    """Holds a worker inside a request, or inside ``load``, until the test opens it."""

    def __init__(self, folder, name="gate"):
        self._reached, self._open = Path(folder, f"{name}.reached"), Path(folder, f"{name}.open")

    def hold(self, result=None):
        tally(self._reached, os.getpid())
        while not self._open.exists():
            time.sleep(0.002)
        return result

    def arrivals(self):
        return [int(line) for line in lines(self._reached)]

    def await_arrivals(self, count=1):
        deadline = time.monotonic() + 60
        while len(self.arrivals()) < count:
            assert time.monotonic() < deadline, f"Only {self.arrivals()} reached the gate."
            time.sleep(0.002)
        return self.arrivals()

    def open(self):
        self._open.touch()

    def shut(self):
        self._open.unlink()


class OnUnpickle:
    """Calls ``function(*args)`` wherever it is unpickled."""

    def __init__(self, *call):
        self._call = call

    def __reduce__(self):
        return self._call[0], self._call[1:]


class OnPickle(OnUnpickle):
    def __reduce__(self):
        self._call[0](*self._call[1:])
        return int, ()


_kept = []


def keep(array):
    _kept.append(array)


def range_of_kept():
    return int(_kept[-1].min()), int(_kept[-1].max())


class Held:
    """A model whose worker can be held, so that the test decides which requests are waiting together."""

    def __init__(self, function):
        self.run = function

    def hold(self, gate):
        gate.hold()


def together(service, folder, calls, view=None):
    """The futures of calls to ``run``, all of which had arrived before any started."""
    gate = Gate(folder, f"gate{time.monotonic_ns()}")
    service.method("hold").submit(gate)
    gate.await_arrivals()
    futures = [(view or service).method("run").submit(*args, **kwargs) for args, kwargs in calls]
    service.wait_ready(60)  # The supervisor reads in order, so it has them.
    gate.open()
    return futures


def each(*items):
    return [((item,), {}) for item in items]


def outcomes(futures):
    return [future.exception(60) or future.result() for future in futures]
