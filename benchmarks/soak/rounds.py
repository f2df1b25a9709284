"""The run: rounds of chaos, each ending in a checkpoint at which nothing is running."""

import contextlib
import faulthandler
import os
import tempfile
import threading
import time
from collections import Counter

import oakum
from benchmarks.soak import gauges
from benchmarks.soak.audit import Audit, describe
from benchmarks.soak.batches import Batches
from benchmarks.soak.guards import Guards
from benchmarks.soak.handles import Handles
from benchmarks.soak.lanes import Lane, Stage, wait_until
from benchmarks.soak.machine import is_simulated
from benchmarks.soak.pool import Pool
from benchmarks.soak.runs import RunLog
from benchmarks.soak.scarcity import LIMIT
from benchmarks.soak.services import Local, Served, Steady
from oakum.devices.machine import describe as describe_machine
from oakum.service.processes import adopt_orphans

# Guards come to rest before the pool, which sleeps and so needs every guarded call to have ended.
PARTS = {part.name: part for part in (Local, Served, Steady, Batches, Guards, Pool, Handles)}

_ROUNDS, _LONGEST_ROUND = 15, 15.0
_FIRST_SETTLING, _LONGEST_SETTLING = 0.5, 10.0


class Soak:
    def __init__(self, parts, duration, seed, patience, progress=lambda line: None):
        self._names, self._duration, self._seed = parts, duration, seed
        self._patience, self._progress = patience, progress
        self._audit, self._events, self._readings = Audit(), Counter(), []
        self._began = time.monotonic()

    def run(self):
        """The record of the run. It stops at the first round that has a problem."""
        adopt_orphans()
        oakum.on_event(lambda event: self._events.update([f"{event.kind}.{event.reason}"]))
        self._gauges = gauges.Gauges()
        try:
            with contextlib.ExitStack() as stack:
                self._play(stack)
        except Exception as error:
            self._audit.problem("unexplained", f"The run raised:\n{describe(error)}")
        is_alone = wait_until(lambda: not gauges.descendants(), self._patience)
        self._audit.require(is_alone, f"These outlived their services: {gauges.descendants()}")
        return self._record()

    def _play(self, stack):
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="soak"))
        log = stack.enter_context(contextlib.closing(RunLog(os.path.join(folder, "runs"))))
        stage = Stage(self._audit, log, folder, self._patience)
        parts = [stack.enter_context(contextlib.closing(PARTS[name](stage))) for name in self._names]
        for device in oakum.gpus():
            oakum.configure(device, limit=LIMIT)
        for part in parts:
            part.wait_ready()
        lanes = [
            Lane(f"{part.name}.{name}", scenes, pause, self._seed, self._audit)
            for part in parts
            for name, (scenes, pause) in part.lanes().items()
        ]
        while not (self._audit.problems or self._is_over()):
            has_stopped = self._round(lanes)
            for part in parts if has_stopped else ():
                part.come_to_rest()
            self._audit.reconcile(log.take())
            self._take_a_reading()

    def _is_over(self):
        return self._elapsed() >= self._duration and len(self._readings) >= gauges.FEWEST_CHECKPOINTS

    def _round(self, lanes):
        """False if a lane is stuck. The first round lasts until every scene has had its effect."""

        def has_tried_all():
            return all(lane.has_played_all for lane in lanes) and not self._audit.untried()

        stop = threading.Event()
        threads = [lane.start(stop) for lane in lanes]
        try:
            time.sleep(min(self._duration / _ROUNDS, _LONGEST_ROUND))
            wait_until(has_tried_all, 3 * self._patience)
        finally:
            stop.set()
        wait_until(lambda: not any(thread.is_alive() for thread in threads), 2 * self._patience)
        if stuck := [thread.name for thread in threads if thread.is_alive()]:
            self._audit.problem("lost", f"These lanes are stuck: {', '.join(stuck)}.")
            faulthandler.dump_traceback()
        return not stuck

    def _take_a_reading(self):
        """Processes take a while to end, so it reads again while a gauge is too far above the last."""
        deadline = time.monotonic() + _LONGEST_SETTLING
        if not self._readings:
            time.sleep(_FIRST_SETTLING)
        reading = self._gauges.read()
        while (
            self._readings and gauges.has_grown(self._readings[-1], reading) and time.monotonic() < deadline
        ):
            time.sleep(0.05)
            reading = self._gauges.read()
        self._readings.append({"seconds": round(self._elapsed(), 1)} | reading)
        self._progress(self._readings[-1], self._audit)

    def _elapsed(self):
        return time.monotonic() - self._began

    def _record(self):
        audit = self._audit
        summary = gauges.summarize(self._readings) if len(self._readings) > 1 else {}
        for name, gauge in summary.items():
            if not gauge["flat"]:
                audit.problem("leak", f"{name} grew from {gauge['first']} to {gauge['last']}.")
        return {
            "passed": not audit.problems,
            "seed": self._seed,
            "seconds": round(self._elapsed(), 1),
            "gpus": [card.name for card in describe_machine().cards],
            "simulated": is_simulated(),
            "requests": dict(sorted(audit.requests.items())),
            "faults": dict(sorted(audit.faults.items())),
            "excused": dict(audit.excused),
            "events": dict(sorted(self._events.items())),
            "problems": dict(audit.problems),
            "details": audit.details,
            "gauges": summary,
            "checkpoints": self._readings,
        }
