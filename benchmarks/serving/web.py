"""The web example under a steady load, while its worker is killed or its server is restarted."""

import contextlib
import os
import signal
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

import oakum
from benchmarks.serving import rig

RATE = 50
MOST_AT_ONCE = 16
PHOTO_SHAPE = (240, 320, 3)


class Outcome(NamedTuple):
    due: float
    ended: float
    status: int
    error: str | None


class Site:
    """gunicorn's four workers over one `oakum serve`."""

    def __init__(self, stack, standby):
        self._path = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "photos.sock")
        self._stack, self._flags = stack, ("--standby", standby, "--timeout", 10)
        self._client = stack.enter_context(oakum.connect(self._path))
        self._start_server()
        self._browser = stack.enter_context(rig.gunicorn(self._path))
        self._client.wait_ready(rig.PATIENCE)
        self._photo = rig.encode(np.random.default_rng(0).integers(256, size=PHOTO_SHAPE, dtype="u1"), "JPEG")
        status, self.answer = self._browser().ask("/photos", self._photo)
        if status != 200:
            raise AssertionError(f"The first request got {status}: {self.answer}")
        self.load(1, lambda: None)

    def load(self, seconds, meanwhile):
        """Requests leave on a schedule and are timed from it, so a stall cannot hide those behind it."""
        start = time.monotonic()
        with ThreadPoolExecutor(MOST_AT_ONCE) as threads:
            times = [start + number / RATE for number in range(round(seconds * RATE))]
            outcomes = threads.map(self._ask_at, times)
            result = meanwhile()
            return list(outcomes), result

    def kill_every_second(self, seconds):
        """Returns when each kill began and ended. They fall at different points of a request's life."""
        start, kills, offsets = time.monotonic(), [], np.random.default_rng(0).random(seconds) / RATE
        for second, offset in enumerate(offsets):
            sleep_until(start + second + 0.4)
            while not (active := [each for each in self._client.health().workers if each.role == "active"]):
                if time.monotonic() > start + seconds:
                    return kills
                time.sleep(0.01)
            sleep_until(start + second + 0.5 + offset)
            began = time.monotonic()
            os.kill(active[0].pid, signal.SIGKILL)
            kills.append((began, time.monotonic()))
        return kills

    def restart_server(self):
        """Returns when it was told to stop, and when its successor was ready."""
        time.sleep(0.5)
        began = time.monotonic()
        self._server.terminate()
        self._server.wait(rig.PATIENCE)
        self._start_server()
        self._client.wait_ready(rig.PATIENCE)
        return began, time.monotonic()

    def _start_server(self):
        self._server = self._stack.enter_context(rig.serve("model:load", self._path, *self._flags))

    def _ask_at(self, due):
        sleep_until(due)
        status, answer = self._browser().ask("/photos", self._photo)
        if status == 200 and answer != self.answer:
            raise AssertionError(f"The answer changed from {self.answer} to {answer}.")
        return Outcome(due, time.monotonic(), status, answer.get("kind"))


def sleep_until(moment):
    time.sleep(max(0.0, moment - time.monotonic()))


def summarize(outcomes, kills):
    """A kill excuses one ``WorkerDied``, of a request that was under way at that moment."""
    failures, unused, unexcused = [each for each in outcomes if each.status != 200], list(kills), 0
    for failure in sorted(failures, key=lambda each: each.ended):
        during = [kill for kill in unused if failure.due <= kill[1] and kill[0] <= failure.ended]
        if failure.error == "WorkerDied" and during:
            unused.remove(during[0])
        else:
            unexcused += 1
    p50, p99 = np.percentile([(each.ended - each.due) * 1e3 for each in outcomes], [50, 99])
    counts = {"requests": len(outcomes), "kills": len(kills), "failed": len(failures), "unexcused": unexcused}
    return counts | {"p50_ms": float(p50), "p99_ms": float(p99)}


def measure_kills(seconds, standby):
    with contextlib.ExitStack() as stack:
        site = Site(stack, standby)
        calm = summarize(*site.load(seconds, list))
        killed = summarize(*site.load(seconds, lambda: site.kill_every_second(seconds)))
    runs = {"calm": calm, "killed": killed}
    named = {f"{run}.{name}": value for run, figures in runs.items() for name, value in figures.items()}
    return {"device": site.answer["device"], **named}


def measure_restart(seconds):
    with contextlib.ExitStack() as stack:
        site = Site(stack, standby=0)
        outcomes, (began, ready) = site.load(seconds, site.restart_server)
        outcomes += site.load(1, list)[0]
    failures = [each for each in outcomes if each.status != 200]
    excused = [
        each for each in failures if each.error == "Unavailable" and began <= each.ended and each.due <= ready
    ]
    return {
        "requests": len(outcomes),
        "unavailable": len(excused),
        "unexcused": len(failures) - len(excused),
        "outage_ms": (ready - began) * 1e3,
    }
