"""Recovery, memory and throughput on GPU 0, which nothing else should be using."""

import contextlib
import itertools
import subprocess
import sys
import threading
import time

import numpy as np

import oakum
from benchmarks.service.models import Card, images, load_llama, load_resnet, tokens

MIB = 1 << 20
BATCH, BATCHES, ROUNDS = 32, 80, 3
# By then the process that is to be the next worker has been forked, and has started the driver.
PREFORK_SECONDS = 1.2


def serve(load, **options):
    return oakum.Service(load, devices=[0], **options)


def timed(service, request, expected):
    """Milliseconds to the answer, which must be right."""
    start = time.perf_counter()
    answer = service(request)
    milliseconds = (time.perf_counter() - start) * 1e3
    check(answer, expected)
    return milliseconds


def check(answer, expected):
    np.testing.assert_allclose(answer, expected, atol=0.02 * np.abs(expected).max(), equal_nan=False)


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(0.005)
    return met


def new_process():
    """The best of two counts, so a cold disk does not flatter the service."""
    samples = []
    for _ in range(2):
        start = time.perf_counter()
        command = [sys.executable, "-m", "benchmarks.service.models"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            if not any(line.startswith("answer") for line in process.stdout):
                raise RuntimeError("The new process gave no answer.")
            samples.append((time.perf_counter() - start) * 1e3)
            process.kill()
        yield {"new_process.ms": samples, "new_process.best_ms": min(samples)}


def recoveries(name, service, request, faults, pause=0.0):
    """From the guilty request's error to the answer of a request made just then."""
    expected = service.wait_ready()(request)
    yield {f"{name}.request_ms": [timed(service, request, expected) for _ in range(15)]}
    noticed, recovered = [], []
    for _ in range(faults):
        service.wait_ready()(request)
        time.sleep(pause)
        start = time.perf_counter()
        try:
            service.method("poison")()
        except oakum.ContextLost:
            noticed.append((time.perf_counter() - start) * 1e3)
        else:
            raise AssertionError("The poison did no harm.")
        recovered.append(timed(service, request, expected))
        yield {f"{name}.guilty_request_ms": noticed, f"{name}.recovery_ms": recovered}


def standby():
    with serve(load_resnet, standby=1, warmup=(images(1),)) as service:
        yield from recoveries("standby", service, images(1), faults=9)


def no_standby():
    with serve(load_resnet) as service:
        yield from recoveries("restart", service, images(1), faults=5, pause=PREFORK_SECONDS)


def idle():
    card, request = Card(), images(1)
    used_at_first, processes_at_first = card.used(), card.processes()

    def held():
        return (card.used() - used_at_first) / MIB, card.processes() - processes_at_first

    def held_at_rest():
        wait_until(lambda: max(held()) <= 0, 1)  # The driver's count can lag behind a process's end.
        return held()

    wakes, rests = [], []
    with serve(load_resnet, idle=0.3) as service:
        expected = service.wait_ready()(request)
        yield dict(zip(("awake.mib", "awake.processes"), held(), strict=True))
        for _ in range(3):
            if not wait_until(lambda: service.health().state == "asleep", 30):
                raise AssertionError(f"The service did not fall asleep: {service.health()}")
            rests.append(held_at_rest())
            wakes.append(timed(service, request, expected))
            most = map(max, zip(*rests, strict=True))
            yield {
                "idle.wake_ms": wakes,
                **dict(zip(("asleep.most_mib", "asleep.most_processes"), most, strict=True)),
            }
    yield dict(zip(("closed.mib", "closed.processes"), held_at_rest(), strict=True))


def throughput():
    """The same callable on the same host batches, here and served, in turns."""
    batches = [images(BATCH, seed) for seed in range(4)]

    def rate(run_map):
        start = time.perf_counter()
        answers = list(run_map(itertools.islice(itertools.cycle(batches), BATCHES)))
        seconds = time.perf_counter() - start
        for answer, right in zip(answers, itertools.cycle(expected)):
            check(answer, right)
        return BATCH * BATCHES / seconds

    with serve(load_resnet, warmup=(batches[0],)) as service:
        direct = load_resnet(oakum.gpu(0))
        # Each has random weights of its own, so each is held to its own first answers.
        contenders = {"direct": lambda items: map(direct, items), "served": service.wait_ready().map}
        first_answers = {name: list(run_map(batches)) for name, run_map in contenders.items()}
        rates = {name: [] for name in contenders}
        for _ in range(1 + ROUNDS):
            for name, run_map in contenders.items():
                expected = first_answers[name]
                rates[name].append(rate(run_map))
        yield {f"{name}.images_per_s": samples[1:] for name, samples in rates.items()}


@contextlib.contextmanager
def watching(card):
    """A list of times and used bytes, taken about every half millisecond."""
    samples, done = [], threading.Event()

    def watch():
        while not done.wait(0.0005):
            samples.append((time.monotonic(), card.used()))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield samples
    finally:
        done.set()
        watcher.join()


def large_model():
    """First with no standby, whose context would count in the peak."""
    card = Card()
    at_first = card.used()
    with serve(load_llama, warmup=(tokens(),)) as service:
        with watching(card) as samples:
            service.wait_ready()
        facts = service.method("facts")()
        sharing = [used for when, used in samples if facts["built"] <= when <= facts["shared"]]
        without_model = facts["used"] - facts["reserved"]
        yield {
            "large.model_mib": facts["model"] / MIB,
            "large.sharing_s": facts["shared"] - facts["built"],
            "large.peak_samples": len(sharing),
            "large.peak_above_model_mib": (max(sharing) - without_model - facts["model"]) / MIB,
            "large.alone_mib": (card.used() - at_first) / MIB,
        }
    wait_until(lambda: card.used() <= at_first, 5)
    with serve(load_llama, standby=1, warmup=(tokens(),)) as service:
        service.wait_ready()
        yield {"large.with_standby_mib": (card.used() - at_first) / MIB}
        yield from recoveries("large", service, tokens(), faults=3)
