"""Urgent requests beside a bulk job, and a bulk job whose workers are recycled."""

import itertools
import statistics
import threading
import time

import oakum
from benchmarks.service import batched_models
from benchmarks.service.batching import ROUNDS, TEXTS, direct_rate, lone_ms

SECONDS, URGENT_SECONDS, URGENT_PER_SECOND = 2.0, 4.0, 20


def bulk_rate(service, seconds=SECONDS):
    """It keeps the queue full. A request that fails ends the benchmark."""
    results, count, start = service.map(itertools.cycle(TEXTS)), 0, time.perf_counter()
    while time.perf_counter() < start + seconds:
        count += len(list(itertools.islice(results, 64)))
    elapsed = time.perf_counter() - start
    results.close()
    return count / elapsed


def beside_urgent(service, times):
    urgent, stop = service.options(priority=1), threading.Event()

    def ask():
        while not stop.wait(1 / URGENT_PER_SECOND - (times[-1] / 1e3 if times else 0)):
            start = time.perf_counter()
            urgent(TEXTS[0])
            times.append((time.perf_counter() - start) * 1e3)

    thread = threading.Thread(target=ask)
    thread.start()
    try:
        return bulk_rate(service, URGENT_SECONDS)
    finally:
        stop.set()
        thread.join()


def measure(name, load, device):
    options = {"devices": [device], "standby": 1, "warmup": (TEXTS[0],)}
    yield {f"{name}.batch_ms": 64e3 / direct_rate(load(device).function, TEXTS, 64)}
    with (
        oakum.Service(load, **options) as service,
        oakum.Service(load, max_requests=1000, **options) as recycled,
    ):
        service.wait_ready(), recycled.wait_ready()
        times, rounds = [], []
        for _ in range(ROUNDS):
            rounds.append((bulk_rate(service), beside_urgent(service, times), bulk_rate(recycled)))
            recycled.wait_ready()  # Its next worker's loading would slow the other service.
        for kind, rates in zip(
            ("alone", "beside_urgent", "recycled"), zip(*rounds, strict=True), strict=True
        ):
            yield {f"{name}.{kind}_per_s": list(rates)}
        health = recycled.health()
        yield {
            f"{name}.lone_ms": lone_ms(service),
            f"{name}.urgent_p99_ms": statistics.quantiles(times, n=100)[-1],
            f"{name}.requests_of_a_worker": health.completed / (health.restarts + 1),
        }


def encoder():
    yield from measure("urgency", batched_models.load_encoder, oakum.gpu(0))


def stand_in():
    yield from measure("urgency_overhead", batched_models.load_stand_in, oakum.cpu())
