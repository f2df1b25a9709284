"""``oakum serve --http`` beside mosec and LitServe, with the same function and the same JSON."""

import asyncio
import contextlib
import importlib.util
import itertools
import json
import os
import re
import signal
import socket
import statistics
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import uvloop

from benchmarks.service.batched_models import FATAL
from benchmarks.service.batching import CLIENTS, ROUNDS, TEXTS

SECONDS, PATIENCE = 3.0, 8.0
# For the fronts of each server, and for the processes that make the load.
PROCESSES = max(1, len(os.sched_getaffinity(0)) // 4)
ROUTES = {"oakum": "/call", "mosec": "/inference", "litserve": "/predict"}


class Connection:
    """As little work as HTTP allows, since the load shares the machine with the server."""

    def __init__(self, port, route):
        self._port, self._streams = port, None
        self._head = (
            f"POST {route} HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n".encode()
        )

    async def post(self, body):
        """The status, which is 0 for no response, and the body."""
        try:
            reader, writer = self._streams = self._streams or await asyncio.open_connection(
                "127.0.0.1", self._port
            )
            writer.write(b"%bcontent-length: %d\r\n\r\n%b" % (self._head, len(body), body))
            head = await reader.readuntil(b"\r\n\r\n")
            return int(head[9:12]), await reader.readexactly(
                int(re.search(rb"(?i)content-length: (\d+)", head)[1])
            )
        except (OSError, EOFError):
            self._streams = None
            await asyncio.sleep(0.05)
            return 0, b""


def encode(text):
    return json.dumps({"texts": text}).encode()


async def _load(port, route, connections, has_fault):
    bodies, statuses, samples, numbers = list(map(encode, TEXTS)), Counter(), {}, itertools.count()
    first = Connection(port, route)
    expected = [json.loads((await first.post(body))[1]) for body in bodies[:16]]

    async def client(connection):
        while time.perf_counter() < end:
            status, answer = await connection.post(bodies[at := next(numbers) % len(bodies)])
            statuses[status] += 1
            if status == 200:
                samples[at] = answer

    async def fault():
        await asyncio.sleep(SECONDS / 3)
        statuses[(await first.post(encode([FATAL] * 16)))[0]] += 1

    end = (start := time.perf_counter()) + SECONDS
    tasks = [client(Connection(port, route)) for _ in range(connections)] + ([fault()] if has_fault else [])
    _, stuck = await asyncio.wait(map(asyncio.ensure_future, tasks), timeout=SECONDS + PATIENCE)
    elapsed = time.perf_counter() - start
    for at in samples.keys() & range(len(expected)):
        np.testing.assert_allclose(
            json.loads(samples[at]), expected[at], atol=0.02 * np.abs(expected[at]).max()
        )
    return statuses[200] / elapsed, statuses.total() - statuses[200] + len(stuck)


def _load_from_one(arguments):
    return uvloop.run(_load(*arguments))


def load(pool, port, route, has_fault=False):
    """Answers a second, and the requests that failed."""
    shares = [(port, route, CLIENTS // PROCESSES, has_fault and not at) for at in range(PROCESSES)]
    return tuple(map(sum, zip(*pool.map(_load_from_one, shares), strict=True)))


async def lone_ms(process, port, route):
    connection, times = Connection(port, route), []
    while (await connection.post(encode(TEXTS[0])))[0] != 200:
        if process.poll() is not None:
            raise RuntimeError("The server did not start.")
    for _ in range(100):
        await asyncio.sleep(0.005)
        start = time.perf_counter()
        await connection.post(encode(TEXTS[0]))
        times.append((time.perf_counter() - start) * 1e3)
    return statistics.median(times)


@contextlib.contextmanager
def serving(server, loader, device):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    line = ["benchmarks.service.http_peers", server, loader, device, port, PROCESSES]
    if server == "oakum":
        line = [
            "oakum",
            "serve",
            f"benchmarks.service.batched_models:{loader}",
            f"--devices={device}",
            "--standby=2",
        ]
        line += [f"--http={port}", f"--http-workers={PROCESSES}", f"--warmup={json.dumps(TEXTS[:1])}"]
    with subprocess.Popen([sys.executable, "-m", *map(str, line)], start_new_session=True) as process:
        try:
            yield process, port
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(PATIENCE)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def compare(name, loader, device):
    for server, route in ROUTES.items():
        if importlib.util.find_spec(server) is None:
            continue
        with serving(server, loader, device) as (process, port), ProcessPoolExecutor(PROCESSES) as pool:
            yield {f"{name}.{server}.lone_ms": uvloop.run(lone_ms(process, port, route))}
            rounds = [load(pool, port, route) for _ in range(1 + ROUNDS)][1:]
            yield {f"{name}.{server}.per_s": [rate for rate, _ in rounds]}
            yield {f"{name}.{server}.calm_failures": sum(failures for _, failures in rounds)}
            yield {f"{name}.{server}.failures": load(pool, port, route, has_fault=True)[1]}


def encoder():
    yield from compare("http", "load_encoder", "cuda:0")


def stand_in():
    yield from compare("http_overhead", "load_stand_in", "cpu")
