"""Services that share a card which is too small for them. A ballast takes the rest of GPU 0."""

import contextlib
import itertools
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np

import oakum
from benchmarks.card import Ballast, Card
from benchmarks.service.gpu import timed
from benchmarks.service.models import Served

MODEL, WIDTH, SERVICES = 2 << 30, 8192, 10
RANDOM_SECONDS, ALONE_SECONDS, TOGETHER_SECONDS = 10.0, 2.0, 24.0
REQUEST = np.random.default_rng(0).random((1, WIDTH), np.float32)


def load(device):
    """Eight layers, of 256 MiB each."""
    import torch

    def build():
        torch.manual_seed(0)
        return torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH, False, str(device)) for _ in range(8)))

    return Served(oakum.shared_weights(build), device)


def calls(seconds, choose, expected):
    """Each request's ms. One that fails is infinity."""
    times, end = [], time.perf_counter() + seconds
    while time.perf_counter() < end:
        try:
            times.append(timed(choose(), REQUEST, expected))
        except oakum.OakumError as error:
            print(error, file=sys.stderr)
            times.append(float("inf"))
    return times


def in_turn(services, rounds, expected):
    """Each request's ms after the first round. All are quiet when it comes."""
    times = []
    for each in services * rounds:
        time.sleep(0.6)
        times.append(timed(each, REQUEST, expected))
    return times[len(services) :]


def swap_processes():
    """From stopping one process to the first answer of the next."""
    times = []
    with contextlib.ExitStack() as stack:
        for _ in range(2):
            start = time.perf_counter()
            stack.close()
            process = subprocess.Popen([sys.executable, "-m", __name__], stdout=subprocess.PIPE)
            stack.enter_context(process), stack.callback(process.kill)
            if not process.stdout.readline():
                raise RuntimeError("The new process gave no answer.")
            times.append((time.perf_counter() - start) * 1e3)
    return times[-1]


def services(load=load, model=MODEL):
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(SERVICES) as threads:

        def start():
            return stack.enter_context(oakum.Service(load, devices=[0], idle="needed", warmup=(REQUEST,)))

        # It has a folder of its own, and so no neighbours.
        with mock.patch.dict(os.environ, OAKUM_NEIGHBOURS=stack.enter_context(tempfile.TemporaryDirectory())):
            apart = stack.enter_context(oakum.Service(load, devices=[0], warmup=(REQUEST,)))
        expected, ballast = apart(REQUEST), Ballast(Card())
        ballast.leave(SERVICES * model // 3)
        first = start()
        everyone = [first, *(start() for _ in range(SERVICES - 1))]
        times = list(threads.map(lambda each: timed(each, REQUEST, expected), everyone))
        yield {"neighbours.all_loaded_ms": max(times)}

        def ask_at_random(source):
            weights = [1 / rank for rank in range(1, SERVICES + 1)]
            return calls(RANDOM_SECONDS, lambda: source.choices(everyone, weights)[0], expected)

        times = list(itertools.chain(*threads.map(ask_at_random, map(random.Random, range(3)))))
        yield {
            "neighbours.requests": len(times),
            "neighbours.failures": times.count(float("inf")),
            "neighbours.longest_ms": max(times),
        }

        # Two fit, with the context of a third. So each of three finds itself parked, and each of more away.
        yield {"neighbours.far_swap_ms": in_turn(everyone[:5], 2, expected)}
        yield {"neighbours.swap_ms": in_turn(everyone[:3], 4, expected)[3:]}
        first(REQUEST)
        time.sleep(0.6)
        pairs = [[timed(each, REQUEST, expected) for each in (first, apart)] for _ in range(500)]
        among, alone = map(statistics.median, zip(*pairs, strict=True))
        yield {"neighbours.among_ms": among, "neighbours.alone_ms": alone}

        list(threads.map(oakum.Service.close, everyone[2:]))
        ballast.leave(2 * model)
        alone = len(calls(ALONE_SECONDS, lambda: first, expected)) / ALONE_SECONDS
        began = time.perf_counter()
        both = list(threads.map(lambda each: calls(TOGETHER_SECONDS, lambda: each, expected), everyone[:2]))
        yield {
            "turns.alone_per_s": alone,
            "turns.together_per_s": sum(map(len, both)) / (time.perf_counter() - began),
            "turns.smaller_share": min(map(len, both)) / sum(map(len, both)),
            "turns.longest_ms": max(map(max, both)),
        }
    yield {"neighbours.process_swap_ms": swap_processes()}


if __name__ == "__main__":
    print(load(oakum.gpu(0))(REQUEST).argmax(), flush=True)
    time.sleep(600)
