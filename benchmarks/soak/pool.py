"""Blocks that are filled on one thread's stream, and checked and freed by another thread."""

import contextlib
import threading
from collections import deque

import numpy as np

import oakum
from benchmarks.soak import machine, scarcity
from benchmarks.soak.lanes import Part
from benchmarks.soak.machine import MIB
from benchmarks.soak.scarcity import LIMIT
from oakum.testing import simulator

_MOST_BLOCKS = 12
_SMALLEST, _LARGEST = 256, MIB
_FALLIBLE = (
    "cuMemAlloc",
    "cuMemCreate",
    "cuMemMap",
    "cuMemSetAccess",
    "cuMemAddressReserve",
    "cuEventCreate",
)
_OUT_OF_MEMORY, _UNKNOWN = 2, 999


class Pool(Part):
    name = "pool"

    def __init__(self, stage):
        self._audit = stage.audit
        self._lock, self._blocks = threading.Lock(), deque()

    def lanes(self):
        trouble = [self.empty_cache, self.lower_the_limit, self.too_large, self.exhaust]
        if machine.is_simulated():
            trouble.append(self.fail_a_driver_call)
        return {"first": ([self.churn], 0.01), "second": ([self.churn], 0.01), "trouble": (trouble, 0.15)}

    def come_to_rest(self):
        """Nothing else is using the GPU now, so the blocks that remain can be parked and brought back."""
        for device in oakum.gpus():
            oakum.sleep(device)
            oakum.wake(device)
        self._audit.fault(f"{self.name}.sleep")
        while self._blocks:
            self._check(*self._blocks.popleft())

    def churn(self, chance):
        """The stream is destroyed while its blocks live on, and may still have work queued."""
        with chance.choice(oakum.gpus()) as device, machine.new_stream(device) as stream, self._late(stream):
            for _ in range(chance.randint(1, 12)):
                self._replace_a_block(chance, stream)

    def empty_cache(self, chance):
        self._expect("empty_cache", lambda: oakum.empty_cache() >= 0, answer=True)

    def too_large(self, chance):
        self._expect("too_large", lambda: oakum.allocate(LIMIT + 1), raises=oakum.TooLarge)

    def exhaust(self, chance):
        def hoard():
            return [oakum.allocate(LIMIT // 8) for _ in range(9)]

        with chance.choice(oakum.gpus()), scarcity.shortage.cast():
            self._expect("out_of_memory", hoard, raises=oakum.OutOfMemory)

    def lower_the_limit(self, chance):
        with scarcity.shortage.cast():
            try:
                for device in oakum.gpus():
                    oakum.configure(device, limit=LIMIT // 8)
                self.churn(chance)
            finally:
                for device in oakum.gpus():
                    oakum.configure(device, limit=LIMIT)
        self._audit.fault(f"{self.name}.lower_limit")

    def fail_a_driver_call(self, chance):
        with scarcity.sabotage.cast():
            for function in _FALLIBLE:
                oakum.empty_cache()
                simulator.fail(function, error=chance.choice([_OUT_OF_MEMORY, _UNKNOWN]))
                self.churn(chance)
                if not simulator.clear_failures():
                    self._audit.fault(f"{self.name}.failed_driver_call")

    def _late(self, stream):
        """Simulated work runs at once unless it is held, and a block that is reused too soon would pass."""
        return (
            simulator.hold(stream, until_awaited=True) if machine.is_simulated() else contextlib.nullcontext()
        )

    def _replace_a_block(self, chance, stream):
        size = round(_SMALLEST * (_LARGEST / _SMALLEST) ** chance.random())
        is_dropped = chance.random() < 0.4
        entry = self._audit.begin(f"{self.name}.allocate", answer=size, excuse=scarcity.excuse())
        try:
            buffer = oakum.allocate(size, stream=stream)
        except Exception as error:
            self._audit.failed(entry, error)
            return
        self._audit.answered(entry, buffer.size)
        byte = entry.ticket % 251
        machine.queue_fill(buffer, byte, stream)
        if is_dropped:  # With its fill still queued, which must not land on the next owner.
            return
        with self._lock:
            self._blocks.append((buffer, byte))
            oldest = self._blocks.popleft() if len(self._blocks) > _MOST_BLOCKS else None
        if oldest:
            self._check(*oldest)

    def _check(self, buffer, byte):
        def bytes_held():
            data = np.frombuffer(buffer.read(), np.uint8)
            return int(data.min()), int(data.max())

        self._expect("check", bytes_held, answer=(byte, byte))
        buffer.free()

    def _expect(self, kind, function, **expectations):
        entry = self._audit.begin(f"{self.name}.{kind}", excuse=scarcity.excuse(), **expectations)
        self._audit.watch(entry, function)
