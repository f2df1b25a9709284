"""Everything at once: 64 threads on 2 GPUs of 2 slots, with failures, nesting and cancellation."""

import asyncio
import collections
import contextlib
import random
import sys
import threading
import time

import pytest

import oakum
from oakum.recovery import scheduler, ticket
from recovery.common import cuda_out_of_memory, start, wait_until, where
from support import isolated

THREADS, CALLS, SLOTS = 64, 12, 2


@pytest.mark.parametrize("seed", [1, 2])
@isolated(gpus=2)
def test_no_gpu_is_oversubscribed_nobody_starves_and_every_call_is_answered_once(seed):
    import gc

    gc.freeze()
    sys.setswitchinterval(1e-4)
    slots, lock = oakum.Slots(SLOTS), threading.Lock()
    inside, most, finished, attempts = (collections.Counter() for _ in range(4))
    first_runs, overtaken = [], []
    everyone = threading.Barrier(THREADS)

    @oakum.guard(slots=slots, devices="all")
    def inner(items):
        return [(item, where()) for item in items]

    @oakum.guard(slots=slots, devices="all", split="items", cpu_slots=3, fallback="out_of_memory")
    def outer(items, key, kind, queued_at):
        device = where()
        with lock:
            inside[device] += 1
            most[device] = max(most[device], inside[device])
            attempts[key] += 1
            if attempts[key] == 1:
                overtaken.append(len(first_runs) - queued_at)
                first_runs.append(key)
        try:
            time.sleep(0.0003)  # The work, during which other threads run.
            fits = {
                "once": attempts[key] > 1,
                "twice": attempts[key] > 2,
                "half": len(items) < 4,
                "never": False,
            }
            if device != "cpu" and not fits.get(kind, True):
                raise cuda_out_of_memory()
            if kind == "bug":
                raise KeyError(key)
            assert inner(items) == [(item, device) for item in items]
            with lock:
                finished.update((key, item) for item in items)
            return [(key, item) for item in items]
        finally:
            with lock:
                inside[device] -= 1

    async def impatiently(arguments, seconds):
        try:
            return await asyncio.wait_for(outer.acall(*arguments), seconds)
        except TimeoutError:
            return None

    def caller(number):
        chance, answered = random.Random(seed * 1000 + number), []
        everyone.wait(30)
        for call in range(CALLS):
            key = number, call
            kind = chance.choices(["fine", "once", "twice", "half", "never", "bug"], [20, 2, 2, 2, 1, 1])[0]
            arguments = list(range(4)), key, kind, len(first_runs)
            try:
                if chance.random() < 0.2:
                    result = asyncio.run(impatiently(arguments, chance.choice([0.001, 0.05, 30])))
                else:
                    result = outer(*arguments)
            except KeyError as error:
                result = None
                assert (kind, error.args) == ("bug", (key,))  # noqa: PT017
            if result is not None:
                assert result == [(key, item) for item in range(4)]
                answered += result
        return answered

    answered = [item for future in [start(caller, n) for n in range(THREADS)] for item in future.result(90)]
    wait_until(lambda: not outer.stats().running)

    stats = outer.stats()
    print(stats, dict(most), "most overtaken:", max(overtaken))
    assert (most["cuda:0"], most["cuda:1"]) == (SLOTS, SLOTS)
    assert 1 <= most["cpu"] <= 3
    assert set(finished.values()) == {1}
    assert set(answered) <= set(finished)
    assert stats.gpu_calls + stats.cpu_calls + stats.failures == THREADS * CALLS
    assert min(stats.retries, stats.splits, stats.failures) > 0
    # In a fair queue each other thread gets one turn first. A thread may also be slow to join it.
    assert max(overtaken) <= 4 * THREADS
    assert (stats.waiting, scheduler.running) == (0, {})


@pytest.mark.parametrize("seed", [1, 2])
@isolated(gpus=2)
def test_guards_of_every_kind_nest_across_devices_without_deadlock(seed):
    import gc

    gc.collect = lambda: 0
    sys.setswitchinterval(1e-5)
    ticket._GRACE_SECONDS, ticket._SPELLS_WAITING_TO_BE_ALONE = 0.002, (0.005, 0.02)
    shared, cpu_slots, devices = oakum.Slots(1), oakum.Slots(1), [oakum.gpu(0), oakum.gpu(1), oakum.cpu()]

    def body(chance, depth):
        time.sleep(0.0001)
        if depth < 3 and chance.random() < 0.5:
            with chance.choice([oakum.current(), oakum.current(), *devices]):
                call(chance, depth + 1)
        if where() != "cpu" and chance.random() < 0.2:
            raise cuda_out_of_memory()

    guards = [
        oakum.guard(body, slots=slots, cpu_slots=cpu_slots, cost=cost, devices="all", fallback=fallback)
        for slots in (None, shared, 2)
        for cost in (None, lambda *_: "150MiB")
        for fallback in ("out_of_memory", True)
    ]
    made = []

    def call(chance, depth):
        made.append(guarded := chance.choice(guards))
        with shared if chance.random() < 0.1 else contextlib.nullcontext():
            if depth or chance.random() < 0.7:
                guarded(chance, depth)
            else:
                asyncio.run(guarded.acall(chance, depth))

    def caller(number):
        chance = random.Random(seed * 1000 + number)
        for _ in range(20):
            call(chance, 0)

    for future in [start(caller, number) for number in range(12)]:
        future.result(90)
    for guarded in guards:
        stats = guarded.stats()
        assert (stats.gpu_calls + stats.cpu_calls, stats.failures) == (made.count(guarded), 0)
    assert (scheduler.running, scheduler._lanes) == ({}, {})
