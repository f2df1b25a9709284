"""What leaving the card costs a program and a service, on GPU 0, which nothing else should be using."""

import contextlib
import os
import statistics
import subprocess
import sys
import time

import oakum
from benchmarks.service.gpu import MIB, timed, wait_until
from benchmarks.service.models import Card, Served, images

IDLE = "--idle=1"
ROUNDS, REQUESTS, RETURNS = 300, 3, 3


class Program:
    """``unchanged.py``, under ``oakum run`` if there are flags."""

    def __init__(self, stack, model, *flags):
        prefix = [sys.executable, "-m", "oakum", "run", *flags, "--"] if flags else []
        command = [*prefix, sys.executable, "-m", "benchmarks.service.unchanged", model]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = stack.enter_context(subprocess.Popen(command, **pipes))
        stack.callback(self.process.kill)

    def ask(self, count=1):
        """The median of so many requests, in ms."""
        print(count, file=self.process.stdin, flush=True)
        return float(self.process.stdout.readline())


def await_empty(card, processes):
    if not wait_until(lambda: card.processes() <= processes, 30):
        raise AssertionError("It has not left the card.")
    time.sleep(0.2)  # The driver's count can lag.


def program():
    card = Card()
    used, processes = card.used(), card.processes()
    with contextlib.ExitStack() as stack:
        plain, idle = Program(stack, "resnet"), Program(stack, "resnet", IDLE)
        large = {"large": Program(stack, "large", IDLE), "adopted": Program(stack, "large", IDLE, "--adopt")}
        plain.ask(50), idle.ask(50)
        for each in (plain, idle):  # The same core, since cores differ by more than the gate costs.
            os.sched_setaffinity(each.process.pid, {max(os.sched_getaffinity(0))})
        # In short turns, since a shared machine changes its speed from one second to the next.
        rounds = [(plain.ask(REQUESTS), idle.ask(REQUESTS)) for _ in range(ROUNDS)]
        yield {
            "leaving.plain_ms": [each[0] for each in rounds],
            "leaving.active_ms": [each[1] for each in rounds],
            "leaving.slowdown": statistics.median(gated / bare for bare, gated in rounds),
        }
        plain.process.kill()
        os.sched_setaffinity(idle.process.pid, os.sched_getaffinity(0))
        for name, each in {"first": idle, **large}.items():
            each.ask()
            times = []
            for _ in range(RETURNS - (name == "large")):
                await_empty(card, processes)
                held = (card.used() - used) / MIB
                times.append(each.ask())
            yield {f"leaving.{name}_ms": times, f"leaving.{name}_idle_mib": held}
            each.process.kill()


def load_compiled(device):
    import torch
    from torch import nn

    def build():
        layers = [
            nn.Conv2d(3, 64, 16, 16),
            nn.GELU(),
            nn.GroupNorm(8, 64),
            nn.Flatten(),
            nn.Linear(12544, 10),
        ]
        return nn.Sequential(*layers).to(str(device)).eval()

    return Served(torch.compile(oakum.shared_weights(build)), device)


def service(load=load_compiled):
    request = images(1)
    with oakum.Service(load, devices=[0], idle=0.3, warmup=(request,)) as served:
        expected, wakes = served(request), []
        for _ in range(RETURNS + 1):
            if not wait_until(lambda: served.health().state == "asleep", 60):
                raise AssertionError(f"The service did not fall asleep: {served.health()}")
            wakes.append(timed(served, request, expected))
        start = time.perf_counter()
        served.restart()
        yield {"compiled.wake_ms": wakes, "compiled.new_worker_ms": (time.perf_counter() - start) * 1e3}
