"""Requests from many threads with faults mixed in, on a real GPU or a simulated one."""

import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import oakum
from service.common import LONG, family, free_memory, on_the_card, quietly
from service.models import lines
from support.driver import wait_until

ERRORS = {
    "assert": (oakum.ContextLost, "Assertion"),
    "bad_address": (oakum.ContextLost, "ILLEGAL_ADDRESS"),
    "fault": (oakum.ContextLost, "ILLEGAL_ADDRESS"),
    "out_of_memory": (oakum.OutOfMemory, "cuda:0"),
    "segfault": (oakum.WorkerDied, "SIGSEGV"),
    "abort": (oakum.WorkerDied, "SIGABRT"),
    "stall": (oakum.DeadlineExceeded, "timeout="),
}


def soak(load, log, poisons, *, tolerance, requests=2000, faults=54):
    """``load`` returns ``work(number, poison)``, which logs the number and gives three times it."""
    quietly()
    chance = random.Random(5)
    guilty = {
        number: poisons[at % len(poisons)] for at, number in enumerate(chance.sample(range(requests), faults))
    }
    free, processes = free_memory(), len(on_the_card())

    start = time.monotonic()
    with oakum.Service(load, workers=2, standby=2, timeout=LONG, warmup=(-1, None)) as service:
        service.wait_ready(2 * LONG)
        loaded, ready = free_memory(), time.monotonic()
        print(f"Ready in {ready - start:.1f} s, holding {(free - loaded) >> 20} MiB.", flush=True)

        def ask(number):
            poison = guilty.get(number)
            view = service.options(timeout=0.3) if poison == "stall" else service
            try:
                return view(number, poison) if number % 2 else view.submit(number, poison).result(LONG)
            except oakum.OakumError as error:
                return error

        with ThreadPoolExecutor(8) as threads:
            answers = list(threads.map(ask, range(requests)))
        service.wait_ready(LONG)
        health = service.health()
        print(f"{faults} faults in {time.monotonic() - ready:.1f} s. {health.restarts} restarts.")
        print(f"The service now holds {(free - free_memory()) >> 20} MiB.", flush=True)

        wrong = {
            number: got for number, got in enumerate(answers) if number not in guilty and got != 3 * number
        }
        assert wrong == {}
        for number, poison in guilty.items():
            kind, word = ERRORS[poison]
            assert isinstance(answers[number], kind), (poison, answers[number])
            assert word in str(answers[number]), (poison, answers[number])
        runs = Counter(map(int, lines(log)))
        may_repeat = {number for number, poison in guilty.items() if poison == "out_of_memory"}
        assert {number: runs[number] for number in range(requests) if runs[number] != 1}.keys() <= may_repeat
        assert (health.state, health.completed, health.failed) == ("ready", requests - faults, faults)
        assert health.faults == faults - len(may_repeat)
        wait_until(lambda: abs(free_memory() - loaded) <= 4 * tolerance, 5)
    print(f"Closed: {(free - free_memory()) >> 20} MiB more in use than at the start.")
    assert (family(), len(on_the_card())) == ({}, processes)
    wait_until(lambda: abs(free_memory() - free) <= tolerance, 5)
