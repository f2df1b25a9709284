"""The supervisor's processor time for each request, as its clients and its queue grow."""

import contextlib
import itertools
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections import deque

import psutil

import oakum

REQUESTS = 6000
# Longer than a client takes to send a request, so that the queue stays as full as it was made.
WORK_SECONDS = 0.0005


def load_slow_echo(device):
    def echo(value):
        time.sleep(WORK_SECONDS)
        return value

    return echo


@contextlib.contextmanager
def serving():
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/socket"
        flags = [f"--socket={path}", "--devices=cpu", "--queue=20000"]
        command = [sys.executable, "-m", "oakum", "serve", f"{__name__}:load_slow_echo", *flags]
        with subprocess.Popen(command) as server:
            try:
                yield path
            finally:
                server.terminate()


def measure(name, path, client_count, outstanding):
    """Each answer is followed by a new request, from the next client in turn."""
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(oakum.connect(path)).wait_ready(60) for _ in range(client_count)]
        supervisor = psutil.Process(clients[0].health().workers[0].pid).parent()
        sent = ((number, client.submit(number)) for number, client in enumerate(itertools.cycle(clients)))
        waiting, lengths = deque(), []

        def run(count):
            for _ in range(count):
                waiting.extend(itertools.islice(sent, outstanding - len(waiting)))
                number, future = waiting.popleft()
                if future.result() != number:
                    raise AssertionError(f"Request {number} came back as {future.result()}.")
                if number % 100 == 0:
                    lengths.append(clients[0].health().queued)

        def reading():
            return sum(supervisor.cpu_times()[:2]), clients[0].health().completed

        run(outstanding)
        lengths.clear()
        seconds_before, completed_before = reading()
        run(REQUESTS)
        seconds, completed = reading()
        for _, future in waiting:
            future.cancel()
    return {
        f"{name}.supervisor_us": (seconds - seconds_before) / (completed - completed_before) * 1e6,
        f"{name}.queued": statistics.median(lengths),
    }


def clients():
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with serving() as path:
        for count in (1, 16, 256):
            yield measure(f"clients_{count}", path, count, 256)


def queued():
    with serving() as path:
        for length in (10, 1000, 10_000):
            yield measure(f"queued_{length}", path, 1, length + 1)
