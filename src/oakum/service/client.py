"""``Service``."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Self

from oakum.core.errors import DeadlineExceeded, Unavailable
from oakum.devices.device import Device
from oakum.service.caller.dispatcher import Limits
from oakum.service.caller.dormant import DormantSession, is_imported_by_a_service
from oakum.service.caller.origin import Origin
from oakum.service.caller.session import Session
from oakum.service.calling import View
from oakum.service.health import Health, WorkerHealth, without_workers
from oakum.service.settings import Settings, name_of, read_settings, seconds

Loader = Callable[[Device], Any] | str


class Service(View):
    """Runs a model in worker processes, so that a dead context, a crash or a hang costs one request::

        def load(device):
            model = oakum.shared_weights(lambda: build_model().to(device).eval())
            return lambda batch: model(oakum.to(batch)).argmax(1)

        with oakum.Service(load, standby=1, timeout=10) as classify:
            labels = classify(batch)

    ``load(device)`` runs in each worker, and returns a callable or an object with methods. It may be any
    function, or ``"module:name"``. The request at fault gets ``ContextLost``, ``WorkerDied`` or
    ``DeadlineExceeded``, and is never run again. Every other request goes to the next worker.

    ``devices``: a list, or ``"all"``. By default the current device, which is the CPU if there is no GPU.
    ``workers``, ``standby``: processes for each device. A standby is loaded, and takes over at once.
    ``timeout``, ``load_timeout``: seconds that a request, or ``load``, may run before its worker is killed.
    ``idle``: quiet seconds after which the service leaves the GPU, until the next request.
    ``queue``, ``queue_bytes``: how much may wait. ``queue_bytes`` also bounds each argument list and result.
    ``cpu_load``: the loader for workers on the CPU, if it is not ``load``.
    ``preload``: modules to import once, before workers are forked. By default the frameworks in use.
    ``warmup``: a tuple of arguments that each worker runs before it counts as ready.

    It also takes the options of ``guard`` and the settings of ``configure``. ``limit`` is for the whole
    service on each device.
    """

    _session: Session

    def __init__(
        self,
        load: Loader,
        *,
        devices: object = None,
        workers: int = 1,
        standby: int = 0,
        timeout: float | None = None,
        load_timeout: float | None = 600,
        idle: float | None = None,
        queue: int = 1024,
        queue_bytes: int | str = "1GiB",
        cpu_load: Loader | None = None,
        preload: str | Iterable[str] | None = None,
        warmup: tuple[Any, ...] | None = None,
        **options: Any,
    ) -> None:
        read = partial(
            read_settings,
            load,
            devices=devices,
            workers=workers,
            standby=standby,
            timeout=timeout,
            load_timeout=load_timeout,
            idle=idle,
            queue=queue,
            queue_bytes=queue_bytes,
            cpu_load=cpu_load,
            preload=preload,
            warmup=warmup,
            options=options,
        )
        if is_imported_by_a_service():
            super().__init__(DormantSession(name_of(load), lambda: _parts(read())))
        else:
            super().__init__(Session(*_parts(read())))
            self._session.connect()

    def wait_ready(self, timeout: float | None = None) -> Self:
        """Waits for every worker and standby, waking the service if it is asleep.

        It raises ``Unavailable``, caused by the error, if ``load`` keeps failing, and ``DeadlineExceeded``
        once ``timeout`` has passed.
        """
        return self._refresh(restart=False, timeout=timeout)

    def restart(self, timeout: float | None = None) -> Self:
        """Replaces every worker and standby, and then does as ``wait_ready``.

        Running requests finish first, the others wait, and shared weights stay. A failed service tries again.
        """
        return self._refresh(restart=True, timeout=timeout)

    def close(self, timeout: float | None = None) -> None:
        """Takes no more requests, finishes those that it has, and returns when its processes have gone.

        Requests that are unfinished after ``timeout`` get ``Unavailable``. In a forked child it only
        disconnects that child.
        """
        self._session.close(seconds("timeout", timeout, may_be_zero=True))

    def health(self) -> Health:
        """The state and the counts. It never waits, and never wakes the service."""
        session = self._session
        if session.is_dormant and not session.is_closed:
            return without_workers("asleep")
        try:
            connection = session.connection or session.connect()
        except Unavailable:  # This is a forked child, and it is too late to connect.
            return without_workers("closed")
        exchange, status = connection.exchange, connection.status
        state = "closed" if session.is_closed else connection.state
        counts, running = exchange.notes.counts, len(exchange.dispatcher.running())
        return Health(
            state=state,
            ok=state in ("ready", "degraded", "asleep"),
            workers=tuple(WorkerHealth(*worker[1:]) for worker in (status.workers if status else ())),
            queued=max(0, len(exchange.dispatcher.requests) - running),
            running=running,
            completed=exchange.completed,
            failed=exchange.failed,
            faults=counts["fault"],
            restarts=counts["restart"],
            retries=counts["retry"],
            splits=counts["split"],
            fallbacks=counts["fallback"],
            shared_bytes=status.shared_bytes if status else 0,
            last_fault=exchange.notes.last_fault,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close(0 if kind is not None and issubclass(kind, KeyboardInterrupt) else None)

    def __repr__(self) -> str:
        name = "" if self._session.name == "Service" else f" {self._session.name}"
        return f"<Service{name}, {self.health().state}>"

    def _refresh(self, *, restart: bool, timeout: float | None) -> Self:
        limit = seconds("timeout", timeout, may_be_zero=True)
        if self._session.is_dormant and is_imported_by_a_service():
            return self
        if not self._session.connect().refresh(restart=restart, timeout=limit):
            raise DeadlineExceeded(
                f"{self._session.name} was not ready after {limit:g} s, and is still loading."
            )
        return self


def _parts(settings: Settings) -> tuple[Origin, Limits]:
    plan, recipe, rules, length = settings
    return Origin(plan, recipe), Limits(plan.name, rules, length, recipe.queue_bytes, plan.timeout)
