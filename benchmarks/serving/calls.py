"""The cost of a call through ``connect``, beside the same call to a ``Service`` in this process."""

import os
import tempfile
import time
from pathlib import Path

import numpy as np

import oakum
from benchmarks.service.calls import FRAME_SHAPE
from benchmarks.serving import rig

LOAD = "benchmarks.service.calls:load_echo"
ROUNDS, WARMUP_ROUNDS, NOOP_CALLS = 40, 3, 400


def time_noop(call):
    start = time.perf_counter()
    for _ in range(NOOP_CALLS):
        call(None)
    return (time.perf_counter() - start) / NOOP_CALLS * 1e6


def time_frame(call, frame):
    frame[0, 0, 0] ^= 1
    start = time.perf_counter()
    returned = call(frame)
    took = (time.perf_counter() - start) * 1e3
    if not np.array_equal(returned, frame):
        raise AssertionError(f"{call} returned another frame.")
    return took


def measure(workers):
    """The two take turns, so that they meet the same noise."""
    frame = np.random.default_rng(0).integers(256, size=FRAME_SHAPE, dtype=np.uint8)
    flags, root, samples = ("--devices", "cpu", "--workers", workers), Path(__file__).parents[2], {}
    with (
        tempfile.TemporaryDirectory() as folder,
        rig.serve(LOAD, path := os.path.join(folder, "echo.sock"), *flags, folder=root),
        oakum.Service(LOAD, devices=["cpu"], workers=workers) as service,
        oakum.connect(path) as client,
    ):
        calls = {"service": service.wait_ready(rig.PATIENCE), "connect": client.wait_ready(rig.PATIENCE)}
        for unit, timer in {"noop_us": time_noop, "frame_ms": lambda call: time_frame(call, frame)}.items():
            for _ in range(WARMUP_ROUNDS + ROUNDS):
                for name, call in calls.items():
                    samples.setdefault(f"{name}.{unit}", []).append(timer(call))
    return {name: values[WARMUP_ROUNDS:] for name, values in samples.items()}
