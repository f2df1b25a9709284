"""Threads that live only long enough to borrow a handle."""

import contextlib
import itertools
import threading

import oakum
from benchmarks.soak import machine, scarcity
from benchmarks.soak.lanes import Part

# A thread for each. A cuBLAS handle takes a quarter of a small simulated card, so only one asks for it.
_LIBRARIES = ("cublas", "cudnn", "cusparse", "cusparse", "own", "own")


class Handles(Part):
    name = "handles"

    def __init__(self, stage):
        self._audit = stage.audit
        self._lock, self._borrowed = threading.Lock(), set()
        self._serials, self._alive = itertools.count(), {}
        self._own = oakum.HandlePool(self._create, self._alive.pop)

    def lanes(self):
        return {"threads": ([self.flock], 0.03)}

    def wait_ready(self):
        """An idle cuDNN handle is kept, so each GPU gets its own before the first checkpoint."""
        for device in oakum.gpus():
            self._visit("cudnn", device)

    def come_to_rest(self):
        most = _LIBRARIES.count("own") * len(oakum.gpus())
        self._audit.require(len(self._alive) <= most, f"{len(self._alive)} handles served {most} borrowers.")
        oakum.empty_cache()
        self._audit.require(not self._alive, f"empty_cache left {len(self._alive)} idle handles.")

    def flock(self, chance):
        device = chance.choice(oakum.gpus())
        threads = [
            threading.Thread(target=self._visit, args=(name, device), daemon=True) for name in _LIBRARIES
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    def _create(self, device):
        serial = next(self._serials)
        self._alive[serial] = device
        return serial

    def _visit(self, library, device):
        entry = self._audit.begin(f"{self.name}.{library}", answer="sound", excuse=scarcity.excuse())
        self._audit.watch(entry, self._borrow, library, device)

    def _borrow(self, library, device):
        with device, machine.new_stream(device) as stream:
            loan = self._own.borrow() if library == "own" else oakum.handle(library, stream)
            with loan as handle, self._noted((library, handle)) as is_alone:
                threading.Event().wait(0.001)
                if library == "own" and self._alive.get(handle) != device:
                    return "destroyed, or another device's"
                return "sound" if is_alone else "lent twice"

    @contextlib.contextmanager
    def _noted(self, key):
        with self._lock:
            is_alone = key not in self._borrowed
            self._borrowed.add(key)
        try:
            yield is_alone
        finally:
            self._borrowed.discard(key)
