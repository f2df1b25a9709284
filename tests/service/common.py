"""Small tools for the service's tests."""

import contextlib
import functools
import gc
import os
import threading
from pathlib import Path

import oakum
from oakum.devices import machine, nvml
from oakum.service.processes import adopt_orphans
from support.driver import wait_until

MIB = 1 << 20
LONG = 60
"""Seconds after which a wait counts as a hang."""


def family(root=None):
    """The name of each process below ``root``, by pid. Zombies count."""
    parents, names = {}, {}
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(OSError):
            head, _, tail = Path(f"/proc/{pid}/stat").read_text().rpartition(")")
            parents[pid], names[pid] = int(tail.split()[1]), head.partition("(")[2]
    found = [root or os.getpid()]
    for pid in found:
        found += [child for child, parent in parents.items() if parent == pid]
    return {pid: names[pid] for pid in found[1:]}


def named(name):
    (pid,) = [pid for pid, found in family().items() if found == name]
    return pid


def reap_orphans():
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def descriptors(pid="self"):
    found = []
    for number in os.listdir(f"/proc/{pid}/fd"):
        with contextlib.suppress(OSError):
            found.append(os.readlink(f"/proc/{pid}/fd/{number}"))
    return sorted(found)


def free_memory(index=0):
    """By the driver's own count, with no context."""
    return nvml.free_memory(machine.describe().cards[index].uuid)


def on_the_card(index=0):
    return nvml.processes(machine.describe().cards[index].uuid)


def tidy(test):
    """Fails a test that leaves a process, a thread, a descriptor or simulated GPU memory behind."""

    @functools.wraps(test)
    def run(**arguments):
        adopt_orphans()
        cards = range(int(os.environ.get("OAKUM_SIMULATOR_GPUS", 0)))
        memory, before = [free_memory(index) for index in cards], set(descriptors())
        test(**arguments)
        gc.collect()

        def left():
            threads = [thread for thread in threading.enumerate() if thread.name == "oakum-service"]
            opened = [each for each in set(descriptors()) - before if "oakum-simulator" not in each]
            return [*family().items(), *threads, *opened]

        with contextlib.suppress(AssertionError):
            wait_until(lambda: not left(), 5)
        assert left() == [], left()
        assert [free_memory(index) for index in cards] == memory

    return run


def pids(service, role=None):
    return [worker.pid for worker in service.health().workers if role in (None, worker.role)]


def kinds(events):
    return [(event.kind, event.reason) for event in events]


def quietly():
    """Records events, and keeps them out of the test's output."""
    import logging

    logging.getLogger("oakum").addHandler(logging.NullHandler())
    events = []
    oakum.on_event(events.append)
    return events
