"""The three services: one made here, one under ``oakum serve``, and one whose worker is never replaced."""

import math
import os
import random
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import oakum
from benchmarks.soak import engines, model
from benchmarks.soak.assassin import Assassin
from benchmarks.soak.lanes import Part, wait_until
from benchmarks.soak.machine import MIB, is_simulated
from benchmarks.soak.traffic import Traffic

Scene = Callable[[random.Random], None]

_ROOT = Path(__file__).parents[2]
_IDLE = 0.25
_SECONDS_UNTIL_TRUCE = 2.0
_WARM_UP = [model.WARM_UP, [0], None]


def _settings(stage, engine):
    return {
        "workers": 2,
        "standby": 1,
        "idle": _IDLE,
        "timeout": stage.patience,
        "limit": 32 * MIB if is_simulated() else 512 * MIB,
        "preload": engines.ENGINES[engine].module,
    }


class _Embattled(Part):
    """Meets every fault, and sleeps at each checkpoint."""

    def __init__(self, stage, service, limit):
        self._stage, self._service, self._limit = stage, service, limit
        self._assassin = Assassin(stage, self.name, service)
        self._traffic = self._traffic_through(service)
        self._is_open = threading.Event()
        self._is_open.set()
        self._truce_at = math.inf

    def lanes(self):
        blows = [*(partial(self._with_a_truce, scene) for scene in self._assassin.scenes()), self._lull]
        lanes = {
            name: ([partial(self._unless_lulled, scene) for scene in scenes], pause)
            for name, (scenes, pause) in self._callers().items()
        }
        return lanes | {"assassin": (blows, 0.3 if is_simulated() else 1.5)}

    def _callers(self):
        traffic = self._traffic
        fatal = [partial(self._unless_in_a_truce, scene) for scene in traffic.fatal()]
        return {
            "first": (traffic.honest(), 0.002),
            "second": (traffic.honest() + traffic.harmless(), 0.002),
            "large": ([traffic.frame] * 3 + traffic.exhausting(self._limit), 0.05),
            "fatal": (fatal, 0.15 if is_simulated() else 0.6),
        }

    def _traffic_through(self, service):
        return Traffic(self._stage, self.name, service, self._assassin.excuse)

    def _unless_lulled(self, scene, chance):
        self._is_open.wait()
        scene(chance)

    def _with_a_truce(self, blow: Scene, chance: random.Random) -> None:
        """A blow waits for a whole service, and poisons can kill workers faster than a GPU loads them."""
        self._truce_at = time.monotonic() + _SECONDS_UNTIL_TRUCE
        try:
            blow(chance)
        finally:
            self._truce_at = math.inf

    def _unless_in_a_truce(self, scene: Scene, chance: random.Random) -> None:
        wait_until(lambda: time.monotonic() < self._truce_at, self._stage.patience)
        scene(chance)

    def _lull(self, chance):
        """Requests come back, and a process may be killed, just as the service is falling asleep."""
        self._is_open.clear()
        try:
            wait_until(lambda: not self._service.health().running, self._stage.patience)
            time.sleep(_IDLE + chance.uniform(-0.02, 0.05))
            if chance.random() < 0.5:
                self._assassin.strike_blindly(chance)
        finally:
            self._is_open.set()
        self._stage.audit.fault(f"{self.name}.lull")

    def wait_ready(self):
        self._service.wait_ready(self._stage.patience)

    def come_to_rest(self):
        def is_asleep():
            health = self._service.health()
            return (health.state, health.workers, health.queued, health.running) == ("asleep", (), 0, 0)

        # Otherwise the supervisor would hold the CPU's weights at some checkpoints, and not at others.
        self._traffic.fall_back(random.Random(0))
        if wait_until(is_asleep, self._stage.patience):
            self._stage.audit.fault(f"{self.name}.sleep")
        else:
            self._stage.audit.problem("broken", f"{self.name} stayed awake: {self._service.health()}")
        self._assassin.forget()

    def close(self):
        self._service.close(self._stage.patience)


class Local(_Embattled):
    name = "service"

    def __init__(self, stage):
        engine = engines.choose("torch")
        settings = _settings(stage, engine)
        load = partial(model.Model, stage.log.path, engine)
        service = oakum.Service(load, devices="all", warmup=(_WARM_UP,), **settings)
        super().__init__(stage, service, settings["limit"])


class Served(_Embattled):
    name = "served"

    def __init__(self, stage):
        engine, path = engines.choose("cupy"), os.path.join(stage.folder, "socket")
        settings = _settings(stage, engine)
        flags = [f"--{name}={value}" for name, value in settings.items()]
        flags += [f"--socket={path}", f"--warmup=[[{model.WARM_UP}, [0], null]]"]
        self._output = Path(stage.folder, "served.txt")
        with self._output.open("ab") as output:
            self._server = subprocess.Popen(
                [sys.executable, "-m", "oakum", "serve", "benchmarks.soak.model:load", *flags],
                cwd=_ROOT,
                env=os.environ | {model.LOG_VARIABLE: stage.log.path, model.ENGINE_VARIABLE: engine},
                stdout=output,
                stderr=output,
            )
        super().__init__(stage, oakum.connect(path), settings["limit"])
        self._path = path
        self._others = [oakum.connect(path) for _ in range(2)]

    def _callers(self):
        others = {
            f"client {number}": (traffic.honest() + traffic.harmless(), 0.01)
            for number, traffic in enumerate(map(self._traffic_through, self._others), 2)
        }
        return super()._callers() | others | {"visitors": ([self._visit], 0.1)}

    def _visit(self, chance):
        """A client of its own, which competes with the lasting ones for the workers, and then leaves."""
        with oakum.connect(self._path) as client:
            traffic = self._traffic_through(client)
            for scene in chance.choices([*traffic.honest(), *traffic.harmless(), traffic.frame], k=12):
                scene(chance)

    def come_to_rest(self):
        for client in self._others:  # One whose supervisor was killed has no connection until it is used.
            client.wait_ready(self._stage.patience)
        super().come_to_rest()

    def close(self):
        super().close()
        for client in self._others:
            client.close(self._stage.patience)
        self._server.terminate()
        try:
            status = self._server.wait(self._stage.patience)
        finally:
            self._server.kill()
        output = self._output.read_text(errors="replace")
        self._stage.audit.require(status == 0, f"oakum serve ended with {status}:\n{output[-2000:]}")


class Steady(Part):
    """The others' workers die too young to show a leak."""

    name = "steady"

    def __init__(self, stage):
        engine = engines.choose("cupy")
        load = partial(model.Model, stage.log.path, engine)
        self._stage = stage
        self._service = oakum.Service(load, warmup=(_WARM_UP,), preload=engines.ENGINES[engine].module)
        self._traffic = Traffic(stage, self.name, self._service)

    def lanes(self):
        traffic = self._traffic
        return {
            "first": (traffic.honest() + traffic.harmless(), 0.002),
            "large": ([traffic.frame], 0.05),
            "passing": ([self._pass_by], 2),
        }

    def _pass_by(self, chance):
        """A service that lives for one burst of requests."""
        with oakum.Service(partial(model.Model, self._stage.log.path, "copies")) as service:
            Traffic(self._stage, self.name, service).burst(chance)

    def wait_ready(self):
        self._service.wait_ready(self._stage.patience)

    def come_to_rest(self):
        self._service.method("rest")()  # It queues behind any cancelled request that is still running.
        health = self._service.health()
        is_at_rest = (health.state, health.queued, health.running, health.restarts) == ("ready", 0, 0, 0)
        self._stage.audit.require(is_at_rest, f"{self.name} is not at rest: {health}")

    def close(self):
        self._service.close(self._stage.patience)
