"""A lane is a thread that plays scenes from a shuffled deck. A part is some lanes and what they drive."""

import random
import threading
import time
from dataclasses import dataclass

from benchmarks.soak.audit import Audit, describe
from benchmarks.soak.runs import RunLog


@dataclass(frozen=True)
class Stage:
    """What all parts share. ``patience`` is the seconds after which a request counts as lost."""

    audit: Audit
    log: RunLog
    folder: str
    patience: float


class Part:
    name: str

    def lanes(self):
        """By name: a list of scenes, each a function of a ``Random``, and the mean pause after one."""
        raise NotImplementedError

    def wait_ready(self):
        pass

    def come_to_rest(self):
        """Once its lanes have stopped: checks its books, and reaches the state in which gauges are read."""

    def close(self):
        pass


class Lane:
    def __init__(self, name, scenes, pause, seed, audit):
        self.name, self._scenes, self._pause, self._audit = name, scenes, pause, audit
        self._chance = random.Random(f"{seed} {name}")
        self._deck = []
        self._played = 0

    @property
    def has_played_all(self):
        return self._played >= len(self._scenes)

    def start(self, stop):
        thread = threading.Thread(target=self._play, args=(stop,), name=self.name, daemon=True)
        thread.start()
        return thread

    def _play(self, stop):
        while not stop.is_set():
            self._deck = self._deck or self._chance.sample(self._scenes, len(self._scenes))
            try:
                self._deck.pop()(self._chance)
            except Exception as error:
                self._audit.problem("unexplained", f"The lane {self.name} raised:\n{describe(error)}")
            self._played += 1
            stop.wait(self._chance.uniform(0, 2 * self._pause))


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(0.005)
    return met
