"""What the replicas and actors load. Ray's processes import this, so it must stay light."""

import os
import signal
import time
from pathlib import Path

import oakum
import oakum.testing


def misbehave(how):
    if how == "fault":
        oakum.testing.fault()
    elif how == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    elif how == "hang":
        time.sleep(600)
    elif how == "raise":
        raise LookupError("mine")


def through_the_device(data):
    buffer = oakum.allocate(len(data))
    buffer.write(data)
    return buffer.read()


class Model:
    def __call__(self, value):
        misbehave(value)
        return through_the_device(value) if isinstance(value, bytes) else value

    def whereabouts(self):
        machine = os.environ["OAKUM_SIMULATOR_LEDGER"]
        return machine, os.environ.get("CUDA_VISIBLE_DEVICES"), str(oakum.current()), os.getpid()

    def count(self, stop):
        yield from range(stop)


def load(device):
    return Model()


def load_counter(device):
    return Model().count


def load_unless(broken, device):
    if Path(broken).exists():
        raise OSError("the weights have gone")
    return Model()


def load_on_the_cpu_only(device):
    if device != oakum.cpu():
        raise OSError("the GPU's build is missing")
    return Model()


def load_squares(device):
    def square(batch, faults=None):
        numbers = (
            [int(number) for number in batch["id"].to_pylist()] if hasattr(batch, "schema") else batch["id"]
        )
        for number in numbers:
            misbehave((faults or {}).get(number))
        through_the_device(b"work")
        return {
            "id": list(numbers),
            "square": [number**2 for number in numbers],
            "on": [str(device)] * len(numbers),
        }

    return square
