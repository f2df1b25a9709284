"""How much memory a service's workers hold, seen from outside them. It makes no context and wakes nothing."""

import contextlib
import os
from collections.abc import Iterable
from typing import NamedTuple

from oakum.devices import machine, nvml
from oakum.service.health import WorkerHealth
from oakum.service.messages import CPU


class Card(NamedTuple):
    total: int
    free: int | None


class Usage(NamedTuple):
    cards: dict[str, Card]
    workers: dict[int, int]
    """Bytes on its own device, by pid. In a container NVML may know a worker by another pid, and omit it."""


def measure(workers: Iterable[WorkerHealth]) -> Usage:
    devices = {worker.pid: worker.device for worker in workers}
    usage = Usage({}, {})
    for index, card in enumerate(machine.describe().cards):
        name = f"cuda:{index}"
        usage.cards[name] = Card(card.total, nvml.free_memory(card.uuid))
        usage.workers.update(each for each in nvml.processes(card.uuid) if devices.get(each.pid) == name)
    for pid in (pid for pid, device in devices.items() if device == CPU):
        with contextlib.suppress(OSError), open(f"/proc/{pid}/statm") as sizes:  # It may have just died.
            usage.workers[pid] = int(sizes.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return usage
