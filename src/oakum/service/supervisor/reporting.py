"""Keeps the status page true to the scheduler."""

import msgspec

from oakum.memory.counted import TOTAL
from oakum.service import ledgers, processes, status
from oakum.service.protocol import CPU, Problem
from oakum.service.scheduling.scheduler import Scheduler
from oakum.service.scheduling.state import State, Worker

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
        self._memory: dict[Worker, tuple[int, int | None]] = {}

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

    def forget_memory(self) -> None:
        """Workers' memory is read again at the next ``publish``."""
        self._memory.clear()

    def publish(self) -> None:
        summary, versions = self._summary, self._scheduler.versions
        summary.state, summary.ok, summary.reason = self._scheduler.state()
        summary.is_settled, summary.version = versions.is_settled, versions.current.number
        summary.methods, summary.yields = versions.current.methods, versions.current.source.yields
        ready = [each for each in versions.current.workers if each.state in (State.active, State.standby)]
        self._memory = {worker: self._memory.get(worker) or _measure(worker) for worker in ready}
        summary.worker_memory = list(self._memory.values())
        summary.workers = [(worker.process.pid, worker.device, worker.state.value) for worker in ready]
        summary.pids = [worker.process.pid for worker in versions.workers() if worker.process]
        summary.memory = {
            device: (sum(version.pools[device].shared_bytes for version in versions), pool.limit)
            for device, pool in versions.current.pools.items()
        }
        self.page.publish(summary)


def _measure(worker: Worker) -> tuple[int, int | None]:
    pid = worker.process.pid
    ledger = None if worker.device == CPU else ledgers.find(pid)
    on_gpu = sum(size for _, holder, _, size, _ in ledgers.read(ledger) if holder == TOTAL)
    return processes.own_memory(pid), on_gpu if ledger or worker.device == CPU else None
