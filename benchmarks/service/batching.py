"""Batched throughput, calm and with guilty requests, beside the same function called in this process."""

import asyncio
import contextlib
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np

import oakum
from benchmarks.service import batched_models
from benchmarks.service.batched_models import FATAL, RAISES, VOCABULARY
from benchmarks.service.models import images

CLIENTS, PROCESSES, ROUNDS = 128, 4, 3
SECONDS, FAULT_SECONDS = 2.0, 8.0
TEXTS = np.random.default_rng(0).integers(1, VOCABULARY, (256, 16)).tolist()


def direct_rate(function, items, size):
    """The function under ``batched``, on full batches."""
    batches = [[items[(start + at) % len(items)] for at in range(size)] for start in range(4)]
    function(batches[0])
    count, start = 0, time.perf_counter()
    while time.perf_counter() < start + SECONDS / 2:
        function(batches[count % 4])
        count += 1
    return count * size / (time.perf_counter() - start)


def lone_ms(call):
    def once():
        time.sleep(0.005)  # So that every process has gone to sleep, as between a quiet service's requests.
        start = time.perf_counter()
        call(TEXTS[0])
        return (time.perf_counter() - start) * 1e3

    return statistics.median(once() for _ in range(100))


class Load:
    """Clients that each wait for their answer. Every 16th answer is compared with that item's first."""

    def __init__(self, service, items, clients):
        self._service, self._items, self._clients = service, items, clients
        self._expected = [service(item) for item in items]
        self.slowest = self.innocent_failures = self.guilty = 0

    def rate(self, seconds=SECONDS, is_guilty=lambda number: None):
        """``is_guilty`` gives the request to send in place of that one, if any."""
        return asyncio.run(self._run(seconds, is_guilty))

    async def _run(self, seconds, is_guilty):
        numbers, answers, samples = itertools.count(), itertools.count(), []
        acall, items, clock = self._service.acall, self._items, time.perf_counter

        async def client():
            while (sent := clock()) < end:
                if poison := is_guilty(number := next(numbers)):
                    await self._poison(poison)
                    continue
                try:
                    answer = await acall(items[number % len(items)])
                except oakum.OakumError:
                    self.innocent_failures += 1
                    continue
                self.slowest = max(self.slowest, clock() - sent)
                if next(answers) % 16 == 0:
                    samples.append((number, answer))

        end = (start := clock()) + seconds
        await asyncio.gather(*(client() for _ in range(self._clients)))
        elapsed = clock() - start
        for number, answer in samples:
            expected = self._expected[number % len(items)]
            np.testing.assert_allclose(answer, expected, atol=0.02 * np.abs(expected).max())
        return next(answers) / elapsed

    async def _poison(self, request):
        try:
            await self._service.acall(request)
        except (oakum.ContextLost, oakum.WorkerDied, ValueError):
            self.guilty += 1
        else:
            raise AssertionError("The guilty request was answered.")


def once_a_second():
    due = time.perf_counter() + 0.5

    def is_guilty(number):
        nonlocal due
        if time.perf_counter() >= due:
            due += 1
            return [FATAL] * 16
        return None

    return is_guilty


def from_one_process(name, load, device):
    direct = load(device)
    with oakum.Service(load, devices=[device], standby=2, warmup=(TEXTS[0],)) as service:
        clients = Load(service.wait_ready(), TEXTS, CLIENTS)
        clients.rate(0.5)
        rounds = [(direct_rate(direct.function, TEXTS, 64), clients.rate()) for _ in range(ROUNDS)]
        yield {
            f"{name}.direct_per_s": [each[0] for each in rounds],
            f"{name}.acall_per_s": [each[1] for each in rounds],
            f"{name}.direct_lone_ms": lone_ms(lambda text: direct.function([text])),
            f"{name}.lone_ms": lone_ms(service),
        }
        raising = clients.rate(SECONDS, lambda number: number % 100 == 99 and [RAISES] * 16)
        yield {
            f"{name}.raising_per_s": raising,
            f"{name}.raising_innocent_failures": clients.innocent_failures,
        }
        clients.slowest = clients.innocent_failures = clients.guilty = 0
        yield {
            f"{name}.faulting_per_s": clients.rate(FAULT_SECONDS, once_a_second()),
            f"{name}.faults": clients.guilty,
            f"{name}.faulting_innocent_failures": clients.innocent_failures,
            f"{name}.slowest_innocent_ms": clients.slowest * 1e3,
        }


def from_four_processes(name, python, server, path):
    while not os.path.exists(path):
        if server.poll() is not None:
            raise RuntimeError(f"oakum serve exited with status {server.returncode}.")
        time.sleep(0.05)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    callers = [python(__name__, path, **pipes) for _ in range(PROCESSES)]
    if not all(caller.stdout.readline() for caller in callers):
        raise RuntimeError("A caller got no answer.")
    rates = []
    for _ in range(ROUNDS):
        for caller in callers:
            print(file=caller.stdin, flush=True)
        rates.append(sum(float(caller.stdout.readline()) for caller in callers))
    yield {f"{name}.connect_per_s": rates}


def texts(name, load, device):
    with contextlib.ExitStack() as stack:

        def python(*arguments, **options):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-m", *arguments], **options))
            stack.callback(process.terminate)
            return process

        path = f"{stack.enter_context(tempfile.TemporaryDirectory())}/socket"
        flags = [f"--socket={path}", f"--devices={device}", f"--warmup={json.dumps(TEXTS[:1])}"]
        # It loads while this process and its service do, and is idle while they are measured.
        server = python("oakum", "serve", f"{load.__module__}:{load.__name__}", *flags)
        yield from from_one_process(name, load, device)
        yield from from_four_processes(name, python, server, path)


def encoder():
    yield from texts("encoder", batched_models.load_encoder, oakum.gpu(0))


def stand_in():
    yield from texts("stand_in", batched_models.load_stand_in, oakum.cpu())


def photos(name="photos", load=batched_models.load_resnet, device="cuda:0"):
    items, direct = list(images(64)), load(oakum.device(device))
    with oakum.Service(load, devices=[device], warmup=(items[0],)) as service:
        clients = Load(service.wait_ready(), items, 64)
        clients.rate(0.5)
        rounds = [(direct_rate(direct.function, items, 32), clients.rate()) for _ in range(ROUNDS)]
        yield {
            f"{name}.direct_per_s": [each[0] for each in rounds],
            f"{name}.acall_per_s": [each[1] for each in rounds],
        }


def photos_stand_in():
    yield from photos("photos_stand_in", batched_models.load_resnet_stand_in, "cpu")


if __name__ == "__main__":  # One of the four processes.
    with oakum.connect(sys.argv[1]) as client:
        callers = Load(client.wait_ready(60), TEXTS, CLIENTS // PROCESSES)
        print("ready", flush=True)
        for _ in sys.stdin:
            print(callers.rate(), flush=True)
            if callers.innocent_failures:
                sys.exit("Requests failed.")
