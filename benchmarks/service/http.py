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

SECONDS, PATIENCE, LOAD_SECONDS = 2.0, 8.0, 60.0
# For the fronts of each server, and for the processes that make the load.
PROCESSES = max(1, len(os.sched_getaffinity(0)) // 4)
# In the order of measuring. LitServe polls while it is idle, so it is the first to go.
ROUTES = {"litserve": "/predict", "mosec": "/inference", "oakum": "/call"}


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


async def _load(port, route, connections, seconds, has_fault):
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
        await asyncio.sleep(seconds / 3)
        statuses[(await first.post(encode([FATAL] * 16)))[0]] += 1

    end = (start := time.perf_counter()) + seconds
    tasks = [client(Connection(port, route)) for _ in range(connections)] + ([fault()] if has_fault else [])
    _, stuck = await asyncio.wait(map(asyncio.ensure_future, tasks), timeout=seconds + PATIENCE)
    elapsed = time.perf_counter() - start
    for at in samples.keys() & range(len(expected)):
        np.testing.assert_allclose(
            json.loads(samples[at]), expected[at], atol=0.02 * np.abs(expected[at]).max()
        )
    return statuses[200] / elapsed, statuses.total() - statuses[200] + len(stuck)


def _load_from_one(arguments):
    return uvloop.run(_load(*arguments))


def load(pool, port, route, seconds, has_fault=False):
    """Answers a second, and the requests that failed."""
    shares = [(port, route, CLIENTS // PROCESSES, seconds, has_fault and not at) for at in range(PROCESSES)]
    return tuple(map(sum, zip(*pool.map(_load_from_one, shares), strict=True)))


async def wait_ready(server, process, port):
    """Raises as soon as the server has exited, or has said that it cannot load."""

    async def first_answer():
        connection = Connection(port, ROUTES[server])
        while (response := await connection.post(encode(TEXTS[0])))[0] != 200:
            if response[0] not in (0, 408, 504):  # A peer's request may time out while its worker loads.
                raise RuntimeError(f"{server} answered {response}.")

    answer, end = asyncio.ensure_future(first_answer()), time.monotonic() + LOAD_SECONDS
    while not (await asyncio.wait([answer], timeout=0.1))[0]:
        if process.poll() is not None or time.monotonic() > end:
            raise RuntimeError(f"{server} did not start. Its exit status is {process.returncode}.")
    answer.result()


async def lone_ms(port, route):
    connection, times = Connection(port, route), []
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
            stop(server, process)


def stop(server, process):
    if server == "oakum":  # Its workers are in groups of their own.
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(PATIENCE)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def measure(name, pool, port, route):
    yield {f"{name}.lone_ms": uvloop.run(lone_ms(port, route))}
    load(pool, port, route, SECONDS / 2)
    rounds = [load(pool, port, route, SECONDS) for _ in range(ROUNDS)]
    yield {f"{name}.per_s": [rate for rate, _ in rounds]}
    yield {f"{name}.calm_failures": sum(failures for _, failures in rounds)}
    yield {f"{name}.failures": load(pool, port, route, SECONDS, has_fault=True)[1]}


def compare(name, loader, device):
    """The servers load side by side. One that fails costs the others none of their figures."""
    with contextlib.ExitStack() as stack:
        started, failures = {}, {}
        for server in filter(importlib.util.find_spec, ROUTES):
            started[server] = stack.enter_context(serving(server, loader, device))
        for server, (process, port) in started.items():
            try:
                uvloop.run(wait_ready(server, process, port))
            except RuntimeError as error:
                failures[server] = error
                stop(server, process)
        pool = stack.enter_context(ProcessPoolExecutor(PROCESSES))
        for server, (process, port) in started.items():
            if server not in failures:
                try:
                    yield from measure(f"{name}.{server}", pool, port, ROUTES[server])
                except Exception as error:
                    failures[server] = error
                stop(server, process)
    if failures:
        raise ExceptionGroup(f"These failed: {', '.join(failures)}.", list(failures.values()))


def encoder():
    yield from compare("http", "load_encoder", "cuda:0")


def stand_in():
    yield from compare("http_overhead", "load_stand_in", "cpu")
