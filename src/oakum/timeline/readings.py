"""Reads who holds each GPU's memory. Nothing here starts the driver, makes a context or waits for a GPU."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from oakum import _native, frameworks
from oakum.core.errors import OakumError
from oakum.devices import machine, nvml
from oakum.memory.counted import POOL_NAME, TOTAL, binds_libraries, holder_name
from oakum.service import ledgers
from oakum.service.client.handle import summaries
from oakum.service.ledgers import Row
from oakum.service.status import Summary

LIMIT, CARD_USED, CARD_TOTAL = "limit", "card used", "card total"


@dataclass(slots=True)
class Reading:
    """One GPU. ``spikes`` are ``held`` at each new peak that came and went since the last reading."""

    held: Counter[str] = field(default_factory=Counter)
    bounds: dict[str, int] = field(default_factory=dict)
    spikes: list[Counter[str]] = field(default_factory=list)


class Reader:
    """Of the processes that share ``ledger``, or with None of this process and its services' workers."""

    def __init__(self, ledger: str | None) -> None:
        self._ledger = ledger
        self._workers: dict[int, str | None] = {}
        self._peaks: dict[tuple[object, ...], int] | None = {} if ledger else None
        """None until the first reading, since this process's earlier peaks are not the recording's."""
        self._seen: dict[str, None] = {}

    def read(self) -> dict[str, Reading]:
        """By device. A GPU that has been read once stays, so that its fall to nothing shows."""
        readings = {gpu: Reading() for gpu in self._seen}
        rises: list[tuple[Reading, str, int]] = []
        peaks: dict[tuple[object, ...], int] = {}
        services = [] if self._ledger else summaries()
        for source, rows in self._sources(services):
            room = {gpu: peak - size for gpu, holder, _, size, peak in rows if holder == TOTAL}
            for gpu, held in _by_library(rows).items():
                readings.setdefault(gpu, Reading()).held.update(held)
            for gpu, holder, pooled, size, peak in rows:
                peaks[key := (source, gpu, holder, pooled)] = peak
                is_new = self._peaks is not None and peak > self._peaks.get(key, 0)
                if is_new and holder != TOTAL and not pooled and (rise := min(peak - size, room[gpu])) > 0:
                    rises.append((readings[gpu], holder_name(holder), rise))
        self._peaks = peaks
        if self._ledger is None:
            _add_uncounted_frameworks(readings)
            _add_services(readings, services)
        for reading, name, rise in rises:
            reading.spikes.append(reading.held + Counter({name: rise}))
        self._seen = dict.fromkeys(readings)
        return {self._bound(gpu, reading): reading for gpu, reading in readings.items()}

    def _sources(self, services: list[Summary]) -> Iterator[tuple[object, list[Row]]]:
        # Under `oakum run` this process and its workers are counted together.
        if ledger := self._ledger or ledgers.of_innermost_run():
            yield ledger, ledgers.read(ledger)
            return
        yield None, [row for index in _native.active_gpus() for row in _native.holders(index)]
        pids = [pid for status in services for pid, device, _ in status.workers if device != "cpu"]
        self._workers = {pid: self._workers.get(pid) or ledgers.find(pid) for pid in pids}
        for pid, path in self._workers.items():
            yield pid, ledgers.read(path)

    def _bound(self, uuid: str, reading: Reading) -> str:
        """Adds what the GPU's holders come up against, and returns its name."""
        for index, card in enumerate(machine.describe().cards):
            if card.uuid == uuid:
                if LIMIT not in reading.bounds:
                    reading.bounds[LIMIT] = _native.pool_limit(index, card.total) or 0
                reading.bounds[CARD_TOTAL] = card.total
                if (free := nvml.free_memory(uuid)) is not None:
                    reading.bounds[CARD_USED] = max(0, card.total - free)
                return f"cuda:{index}"
        return uuid  # A child sees it, and this process does not.


def _by_library(rows: list[Row]) -> dict[str, Counter[str]]:
    """What a library has from the pool counts under that library, and not under the pool as well."""
    gpus: dict[str, Counter[str]] = {}
    for gpu, holder, pooled, size, _ in rows:
        held = gpus.setdefault(gpu, Counter())
        if holder != TOTAL:
            held[holder_name(holder)] += size
            held[POOL_NAME] -= size if pooled else 0
    return {gpu: +held for gpu, held in gpus.items()}


def _add_uncounted_frameworks(readings: dict[str, Reading]) -> None:
    """Where the core does not stand before the driver, the frameworks still tell their own figures."""
    started = [] if binds_libraries() else frameworks.started()
    for index in _native.active_gpus():
        reading = _reading_of(readings, index)
        # A dead context has nothing to tell.
        with contextlib.suppress(OakumError, RuntimeError), _native.Inquiry() as is_present:
            if is_present and started:
                with _on(index):
                    reading.held += Counter({each.name: sum(each.usage(index)) for each in started})


@contextlib.contextmanager
def _on(index: int) -> Iterator[None]:
    """Unlike ``caches.visiting`` it asks the context nothing, so it cannot disturb a graph capture."""
    binding = _native.bind_thread(index)
    try:
        yield
    finally:
        _native.restore_thread(binding)


def _add_services(readings: dict[str, Reading], services: list[Summary]) -> None:
    limits: dict[int, list[int]] = {}
    for status in services:
        for device, (weights, limit) in status.memory.items():
            if device != "cpu" and (index := _native.parse_device(device)) < len(machine.describe().cards):
                if not ledgers.of_innermost_run():  # Its ledger has them.
                    _reading_of(readings, index).held[ledgers.SHARED_WEIGHTS] += weights
                limits.setdefault(index, []).append(limit or 0)
    for index, each in limits.items():
        _reading_of(readings, index).bounds[LIMIT] = sum(each) if all(each) else 0


def _reading_of(readings: dict[str, Reading], index: int) -> Reading:
    return readings.setdefault(machine.describe().cards[index].uuid, Reading())
