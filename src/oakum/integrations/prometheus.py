"""Prometheus metrics for guards, services, events and memory. It needs the ``prometheus`` extra."""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any

from oakum.core.events import Event, on_event
from oakum.core.locks import ProcessLock
from oakum.devices.report import report
from oakum.recovery.guard import Guarded, GuardedMethod
from oakum.service import status, usage
from oakum.service.batching.decorator import Batched
from oakum.service.client.client import Client
from oakum.service.health import Health

try:
    from prometheus_client import registry
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
except ModuleNotFoundError as error:
    advice = "Metrics need prometheus-client. Install it with: pip install 'oakum[prometheus]'"
    raise ModuleNotFoundError(advice, name=error.name) from None

__all__ = ["Collector"]

_STATES = ("starting", "ready", "degraded", "asleep", "failed", "closed")

# Name, labels and help. A name that ends with _total is a counter.
# No label is called `service`, since Prometheus's discovery in Kubernetes overwrites that one.
_METRICS = {
    "guard_calls_total": ("guard outcome", "Calls that returned from a GPU or from the CPU, or failed."),
    "guard_retries_total": ("guard", "Attempts made again after out-of-memory."),
    "guard_splits_total": ("guard", "Times that a batch was halved."),
    "guard_running_calls": ("guard", "Calls that are running."),
    "guard_waiting_calls": ("guard", "Calls that are waiting for a slot."),
    "service_up": ("model", "1 when the service is taking requests."),
    "service_version": ("model", "1, and one more for each reload."),
    "service_state": ("model state", "1 for the state that the service is in."),
    "service_workers": ("model device role", "Workers that have loaded."),
    "service_queued_requests": ("model", "Requests that are waiting for a worker."),
    "service_running_requests": ("model", "Requests that workers have been given."),
    "service_oldest_running_seconds": ("model", "For how long the oldest running request has run."),
    "service_requests_total": ("model outcome", "Requests that completed, or were accepted and failed."),
    "service_faults_total": ("model", "Dead contexts, deaths and missed deadlines."),
    "service_restarts_total": ("model", "Workers that were replaced, for any reason."),
    "service_retries_total": ("model", "Attempts made again after out-of-memory."),
    "service_splits_total": ("model", "Times that a batch was halved."),
    "service_fallbacks_total": ("model", "Requests that went to the CPU instead of a GPU."),
    "service_isolations_total": ("model", "Times that requests which had failed together were run apart."),
    "service_last_fault_timestamp_seconds": ("model", "When the last fault happened, since the epoch."),
    "service_shared_weights_bytes": ("model", "The size of the shared weights, over all devices."),
    "service_worker_memory_bytes": ("model device role", "What workers hold, with their contexts."),
    "service_worker_host_bytes": ("model device role worker", "Each worker's own host memory."),
    "service_worker_gpu_bytes": ("model device role worker", "What each worker has allocated on its GPU."),
    "events_total": ("kind reason device", "Events in this process."),
    "memory_live_bytes": ("device holder", "Memory in use, by who holds it."),
    "memory_cached_bytes": ("device holder", "Memory that is held for reuse."),
    "memory_spilled_bytes": ("device", "Host memory that stands in for the GPU's."),
    "memory_limit_bytes": ("device", "The most that this process may allocate."),
    "device_capacity_bytes": ("device", "All of the device's memory."),
    "device_free_bytes": ("device", "Memory that no process holds."),
}
_HISTOGRAMS = {
    "service_queued_seconds": (status.TIME_QUEUED, "How long answered requests waited for a worker."),
    "service_running_seconds": (status.TIME_RUNNING, "How long they then took."),
    "service_batch_size": (status.BATCH_SIZES, "The requests in each batch that gave answers."),
}
# A series of these that has gone would leave its last value on a graph, and an alert on it silent.
_FALL_TO_ZERO = (
    "service_workers",
    "service_worker_memory_bytes",
    "service_worker_host_bytes",
    "service_worker_gpu_bytes",
    "memory_live_bytes",
    "memory_cached_bytes",
)

Sample = tuple[str, tuple[str, ...], float | None]


class Collector(registry.Collector):
    """Reads the given guards, services and clients at each scrape, and this process's events and memory::

        prometheus_client.REGISTRY.register(Collector(find_faces, classifier=service))

    A keyword gives the label, which is otherwise the guard's or service's name, or a client's socket.
    A scrape makes no context and wakes no service. ``memory=False`` leaves out this process's memory.
    """

    def __init__(self, *watched: object, memory: bool = True, **named: object) -> None:
        if not isinstance(memory, bool):
            raise TypeError(f"memory must be True or False, not {memory!r:.80}.")
        self._watched: dict[tuple[bool, str], Any] = {}
        for label, each in [*((None, each) for each in watched), *named.items()]:
            is_guard, own_name = _identify(each)
            if self._watched.setdefault((is_guard, label or own_name), each) != each:
                raise ValueError(f"Two are called {label or own_name!r}. Pass them by different keywords.")
        self._has_memory = memory
        self._meters = {label: usage.Meter() for is_guard, label in self._watched if not is_guard}
        self._events: Counter[tuple[str, str, str]] = Counter()
        self._seen: dict[tuple[str, tuple[str, ...]], float | None] = {}
        self._lock = ProcessLock()
        self._stop_counting = on_event(self._count)

    def close(self) -> None:
        """Stops counting events. Call it for a collector that is unregistered, which otherwise lives on."""
        self._stop_counting()

    def describe(self) -> Iterator[Metric]:
        yield from (_families() | _histograms()).values()

    def collect(self) -> Iterator[Metric]:
        families, histograms = _families(), _histograms()
        # Several parts may tell of one device, and a series must appear only once.
        samples = self._seen | {sample[:2]: sample[2] for sample in self._samples(histograms)}
        self._seen = {
            key: 0 for key, value in samples.items() if key[0] in _FALL_TO_ZERO and value is not None
        }
        for (name, labels), value in samples.items():
            if value is not None:
                families[name].add_metric(labels, value)
        yield from (family for family in (families | histograms).values() if family.samples)

    def _samples(self, histograms: dict[str, HistogramMetricFamily]) -> Iterator[Sample]:
        if self._has_memory:
            yield from _of_memory()
        for (is_guard, label), each in self._watched.items():
            if is_guard:
                yield from _of_guard(label, each)
                continue
            health, page = each._look()
            yield from _of_service(label, health, page and page.summary(), self._meters[label])
            for name, family in histograms.items() if page else ():
                counts, total = page.histogram(place := _HISTOGRAMS[name][0])
                bounds = [*map(str, map(float, status.BOUNDS[place])), "+Inf"]
                family.add_metric(
                    [label], list(zip(bounds, itertools.accumulate(counts), strict=True)), total
                )
        with self._lock.here:
            events = self._events.copy()
        yield from (("events_total", labels, count) for labels, count in events.items())

    def _count(self, event: Event) -> None:
        with self._lock.here:
            self._events[event.kind, event.reason, event.device or ""] += 1


def _identify(watched: object) -> tuple[bool, str]:
    """Whether it is a guard, and its name."""
    if isinstance(watched.function if isinstance(watched, Batched) else watched, Guarded | GuardedMethod):
        return True, watched.__qualname__  # type: ignore[attr-defined]
    if isinstance(watched, Client):
        return False, watched._handle.name
    raise TypeError(f"Collector takes guarded functions, services and clients, not {watched!r:.80}.")


def _families() -> dict[str, CounterMetricFamily | GaugeMetricFamily]:
    return {
        name: (CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily)(
            f"oakum_{name}", text, labels=labels.split()
        )
        for name, (labels, text) in _METRICS.items()
    }


def _histograms() -> dict[str, HistogramMetricFamily]:
    return {
        name: HistogramMetricFamily(f"oakum_{name}", text, labels=["model"])
        for name, (_, text) in _HISTOGRAMS.items()
    }


def _of_guard(label: str, guarded: Guarded[..., object]) -> Iterator[Sample]:
    stats = guarded.stats()
    yield "guard_calls_total", (label, "gpu"), stats.gpu_calls
    yield "guard_calls_total", (label, "cpu"), stats.cpu_calls
    yield "guard_calls_total", (label, "failed"), stats.failures
    yield "guard_retries_total", (label,), stats.retries
    yield "guard_splits_total", (label,), stats.splits
    yield "guard_running_calls", (label,), stats.running
    yield "guard_waiting_calls", (label,), stats.waiting


def _of_service(
    label: str, health: Health, summary: status.Summary | None, meter: usage.Meter
) -> Iterator[Sample]:
    yield "service_up", (label,), int(health.ok)
    yield from (("service_state", (label, state), int(state == health.state)) for state in _STATES)
    yield "service_queued_requests", (label,), health.queued
    yield "service_running_requests", (label,), health.running
    yield "service_oldest_running_seconds", (label,), health.oldest_running or 0
    yield "service_shared_weights_bytes", (label,), health.shared_bytes
    if health.last_fault and health.last_fault.kind == "unreachable":
        return  # Its counts are unknown, and a zero would read as a reset.
    yield "service_version", (label,), health.version
    yield "service_requests_total", (label, "completed"), health.completed
    yield "service_requests_total", (label, "failed"), health.failed
    for name in ("faults", "restarts", "retries", "splits", "fallbacks", "isolations"):
        yield f"service_{name}_total", (label,), getattr(health, name)
    if health.last_fault is not None:
        yield "service_last_fault_timestamp_seconds", (label,), health.last_fault.time

    memory = meter.read(health.workers, summary.cards if summary else None)
    devices = {*(summary.devices if summary else ()), *(worker.device for worker in health.workers)}
    for device, role in itertools.product(devices, ("active", "standby")):
        workers = [worker for worker in health.workers if (worker.device, worker.role) == (device, role)]
        for number, worker in enumerate(workers):
            yield "service_worker_host_bytes", (label, device, role, str(number)), worker.host_memory
            yield "service_worker_gpu_bytes", (label, device, role, str(number)), worker.gpu_memory
        pids = [worker.pid for worker in workers]
        sizes = [memory.workers[pid] for pid in pids if pid in memory.workers]
        yield "service_workers", (label, device, role), len(pids)
        yield "service_worker_memory_bytes", (label, device, role), sum(sizes) if sizes or not pids else None
    for device, card in memory.cards.items():
        yield "device_capacity_bytes", (device,), card.total
        if card.free is not None:
            yield "device_free_bytes", (device,), card.free


def _of_memory() -> Iterator[Sample]:
    for device, figures in report().as_dict().items():
        for holder, sizes in figures["holders"].items():
            yield "memory_live_bytes", (device, holder), sizes["live"]
            yield "memory_cached_bytes", (device, holder), sizes["cached"]
        yield "memory_spilled_bytes", (device,), figures["spilled"]
        yield "memory_limit_bytes", (device,), figures["limit"]
        yield "device_capacity_bytes", (device,), figures["total"]
        yield "device_free_bytes", (device,), figures["free"]
