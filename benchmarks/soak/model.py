"""What the soak's services load: honest work, and every way for a request to go wrong."""

import ctypes
import faulthandler
import os
import resource
import sys
import threading
import time

import numpy as np

import oakum
from benchmarks.soak import engines
from benchmarks.soak.machine import ABSURD, MIB, drop_caches
from benchmarks.soak.runs import RunLog
from oakum.testing import fault, simulator, stall

LOG_VARIABLE, ENGINE_VARIABLE = "SOAK_LOG", "SOAK_ENGINE"
WARM_UP = 0
"""The ticket of each new worker's first request, which is not logged."""

_STALL_SECONDS = 1.5
_UNKNOWN_ERROR = 999


class Refused(Exception):
    """The user's own error."""


def load(device):
    """For ``oakum serve``, whose command line can name a loader but give it no arguments."""
    return Model(os.environ[LOG_VARIABLE], os.environ[ENGINE_VARIABLE], device)


class Model:
    def __init__(self, log, engine, device):
        faulthandler.disable()  # The crashes are on purpose, and need no traceback or core file.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        self._log, self._engine = RunLog(log), engines.start(engine, device)

    def __call__(self, request):
        ticket, rows, poison = request
        if ticket == WARM_UP:
            return self._engine.look_up(np.array(rows), ticket)
        with self._log.running(ticket):
            if poison is not None:
                return getattr(self, f"_{poison}")(ticket)
            return self._engine.look_up(rows, ticket)

    def frame(self, ticket, frame):
        with self._log.running(ticket):
            return self._engine.shift(frame, ticket)

    def each(self, ticket, rows, poison=None):
        with self._log.running(ticket):
            yield from self._engine.look_up(rows, ticket).tolist()
            if poison is not None:
                yield getattr(self, f"_{poison}")(ticket)

    @oakum.guard(split=("rows", "places"))
    def greedy(self, ticket, rows, places, row_bytes):
        """Only the piece that holds the first row is logged."""
        oakum.allocate(len(rows) * row_bytes)
        return self((ticket, rows, None)) if places[0] == 0 else self._engine.look_up(rows, ticket)

    @oakum.guard(fallback={"out_of_memory"})
    def fits_only_the_host(self, ticket, rows):
        if oakum.current() != oakum.cpu():
            oakum.allocate(ABSURD)
        return self((ticket, rows, None))

    def rest(self):
        drop_caches()

    # Poisons

    def _exception(self, ticket):
        raise Refused(f"<{ticket}>")

    def _unpicklable_error(self, ticket):
        raise Refused(f"<{ticket}>", threading.Lock())

    def _unpicklable_result(self, ticket):
        return threading.Lock()

    def _too_large(self, ticket):
        oakum.allocate(ABSURD)

    def _out_of_memory(self, ticket):
        held = []
        while True:  # The service's limit ends this.
            held.append(oakum.allocate(max(MIB, oakum.current().memory().limit // 4)))

    def _failed_driver_call(self, ticket):
        oakum.empty_cache()
        for function in ("cuMemCreate", "cuMemAlloc"):  # Which is used depends on the kind of pool.
            simulator.fail(function, error=_UNKNOWN_ERROR)
        try:
            oakum.allocate(2 * MIB)
        finally:
            simulator.clear_failures()

    def _bad_store(self, ticket):
        fault()

    def _bad_index(self, ticket):
        self._engine.kill_the_context()

    def _segfault(self, ticket):
        ctypes.string_at(0)

    def _abort(self, ticket):
        os.abort()

    def _exit(self, ticket):
        sys.exit(3)

    def _stall(self, ticket):
        stall(_STALL_SECONDS)
        threading.Event().wait()  # So that a late supervisor still finds it running.

    def _hang(self, ticket):
        threading.Event().wait()

    def _dawdle(self, ticket):
        time.sleep(0.02)
        return ticket
