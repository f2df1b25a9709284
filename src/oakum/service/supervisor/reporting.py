"""Keeps the status page true to the scheduler."""

import msgspec

from oakum.service import status
from oakum.service.protocol import Problem
from oakum.service.scheduling.scheduler import Scheduler
from oakum.service.scheduling.state import State

_COUNTS = {
    "restart": status.RESTARTS,
    "retry": status.RETRIES,
    "split": status.SPLITS,
    "fallback": status.FALLBACKS,
    "isolate": status.ISOLATIONS,
}


class Reporter:
    def __init__(
        self,
        page: status.Page,
        scheduler: Scheduler,
        devices: tuple[str, ...],
        cards: dict[str, tuple[str, int]] | None,
    ) -> None:
        self.page, self._scheduler = page, scheduler
        self._summary = msgspec.structs.replace(page.summary(), devices=devices, cards=cards)

    def note_fault(self, kind: str, problem: Problem) -> None:
        self.page.cells[status.FAULTS] += 1
        self._summary.note_fault(kind, problem.device, problem.text)

    def note_event(self, kind: str, device: str | None, reason: str, details: dict[str, object]) -> None:
        if reason == "load_failed" and kind != "outage":
            self._summary.note_fault(reason, device, str(details["error"]))
        else:
            self.count(kind)

    def count(self, event: str | None) -> None:
        if event in _COUNTS:
            self.page.cells[_COUNTS[event]] += 1

    def publish(self) -> None:
        summary, versions = self._summary, self._scheduler.versions
        summary.state, summary.ok, summary.reason = self._scheduler.state()
        summary.is_settled, summary.version = versions.is_settled, versions.current.number
        summary.methods = versions.current.methods
        ready = (each for each in versions.current.workers if each.state in (State.active, State.standby))
        summary.workers = [(worker.process.pid, worker.device, worker.state.value) for worker in ready]
        summary.pids = [worker.process.pid for worker in versions.workers() if worker.process]
        summary.memory = {
            device: (sum(version.pools[device].shared_bytes for version in versions), pool.limit)
            for device, pool in versions.current.pools.items()
        }
        self.page.publish(summary)
