"""How much memory a service's workers hold, seen from outside them. It makes no context and wakes nothing."""

import contextlib
import os
import threading
from collections.abc import Iterable
from typing import NamedTuple

from oakum.core.locks import ProcessLock
from oakum.devices import machine, nvml
from oakum.service.health import WorkerHealth
from oakum.service.protocol import CPU

# The driver can be slow to start, and can hang with a sick card. A probe must be answered all the same.
_PATIENCE = 1.0


class Card(NamedTuple):
    total: int
    free: int | None


class Usage(NamedTuple):
    cards: dict[str, Card]
    workers: dict[int, int]
    """Bytes on its own device, by pid. In a container NVML may know a worker by another pid, and omit it."""


class Meter:
    """Reads in a thread of its own, and at most one at a time."""

    def __init__(self) -> None:
        self._lock = ProcessLock()
        self._reading: tuple[threading.Thread, Usage] | None = None

    def read(self, workers: Iterable[WorkerHealth], cards: dict[str, tuple[str, int]] | None = None) -> Usage:
        """What could not be read in time is left out. ``cards`` is as in a service's ``Summary``."""
        with self._lock.here:
            if self._reading is None or not self._reading[0].is_alive():
                usage, devices = Usage({}, {}), {worker.pid: worker.device for worker in workers}
                thread = threading.Thread(
                    target=_fill, args=(usage, devices, cards), name="oakum-meter", daemon=True
                )
                thread.start()
                self._reading = thread, usage
            thread, usage = self._reading
        thread.join(_PATIENCE)
        return Usage(usage.cards.copy(), usage.workers.copy())


def _fill(usage: Usage, devices: dict[int, str], cards: dict[str, tuple[str, int]] | None) -> None:
    if cards is None:
        cards = {
            f"cuda:{index}": (card.uuid, card.total) for index, card in enumerate(machine.describe().cards)
        }
    for name, (uuid, total) in cards.items():
        usage.cards[name] = Card(total, nvml.free_memory(uuid))
        usage.workers.update(each for each in nvml.processes(uuid) if devices.get(each.pid) == name)
    for pid in (pid for pid, device in devices.items() if device == CPU):
        with contextlib.suppress(OSError), open(f"/proc/{pid}/statm") as sizes:  # It may have just died.
            usage.workers[pid] = int(sizes.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
