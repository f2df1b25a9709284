"""A service with batches and ``concurrency``, where a bystander may run twice but must never fail."""

import contextlib
from functools import partial

import oakum
from benchmarks.soak import engines, model
from benchmarks.soak.lanes import Part, wait_until
from benchmarks.soak.machine import is_simulated
from benchmarks.soak.traffic import Traffic


class _NoLog:
    def running(self, ticket):
        return contextlib.nullcontext()


class BatchedModel(model.Model):
    def __init__(self, log, engine, device):
        super().__init__(log, engine, device)
        self._log = _NoLog()

    @oakum.batched(max_size=32, size=lambda request: 1 + len(() if request[1] is None else request[1]) // 16)
    def __call__(self, requests):
        return [model.Model.__call__(self, request) for request in requests]

    @oakum.batched(max_size=4, key=lambda ticket, frame: len(frame).bit_length())
    def frame(self, tickets, frames):
        return list(map(partial(model.Model.frame, self), tickets, frames))


def _excuse(error):
    return "its stream shared a lost worker" if "it had already yielded" in str(error) else None


class Batches(Part):
    name = "batches"

    def __init__(self, stage):
        engine, self._stage = engines.choose("cupy"), stage
        self._service = oakum.Service(
            partial(BatchedModel, stage.log.path, engine),
            workers=2,
            standby=1,
            concurrency=3,
            idle=0.25,
            timeout=stage.patience,
            warmup=([model.WARM_UP, [0], None],),
            preload=engines.ENGINES[engine].module,
        )
        self._traffic = Traffic(stage, self.name, self._service, lambda: _excuse, is_logged=False)

    def lanes(self):
        traffic = self._traffic
        return {
            "first": (traffic.honest(), 0.004),
            "second": ([*traffic.honest(), *traffic.harmless(), traffic.frame], 0.004),
            "fatal": ([*traffic.fatal(), self._restart], 0.3 if is_simulated() else 1.0),
        }

    def _restart(self, chance):
        self._service.restart(self._stage.patience)
        self._stage.audit.fault(f"{self.name}.restart")

    def wait_ready(self):
        self._service.wait_ready(self._stage.patience)

    def come_to_rest(self):
        def is_asleep():
            health = self._service.health()
            return (health.state, health.queued, health.running, health.oldest_running) == (
                "asleep",
                0,
                0,
                None,
            )

        self._stage.audit.require(
            wait_until(is_asleep, self._stage.patience), f"{self.name} stayed awake: {self._service.health()}"
        )

    def close(self):
        self._service.close(self._stage.patience)
