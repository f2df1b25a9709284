"""``Service``."""

import dataclasses
import socket
from collections.abc import Callable, Coroutine, Iterable
from functools import partial
from typing import Any, Self, Unpack, overload

from oakum.core.errors import Unavailable
from oakum.devices.device import Device
from oakum.service import code, health, processes, protocol, status
from oakum.service.client.annotations import Loader as Loader
from oakum.service.client.annotations import Options, P, R, T
from oakum.service.client.client import Client
from oakum.service.client.handle import Handle, is_imported_by_a_service
from oakum.service.client.origin import Owner, Parent
from oakum.service.settings import Settings, name_of, read_settings
from oakum.service.transport.channel import File, Socket

#: ``oakum.testing.inline`` puts here what makes a service's origin, from its loader and ``read_settings``.
substitutes: list[Callable[[Loader, Callable[[Loader], Settings]], Owner]] = []


class Service(Client[P, R]):
    """Runs a model in worker processes, so that a dead context, a crash or a hang costs one request::

        def load(device):
            model = oakum.shared_weights(lambda: build_model().to(device).eval())
            return lambda batch: model(oakum.to(batch)).argmax(1)

        with oakum.Service(load, standby=1, timeout=10) as classify:
            labels = classify(batch)

    ``load(device)`` runs in each worker, and returns a callable, an object with methods, or a mapping of
    callables. It may be any function, or ``"module:name"``.
    The request at fault gets ``ContextLost``, ``WorkerDied`` or
    ``DeadlineExceeded``, and is never run again. Every other request goes to the next worker.

    ``devices``: a list, or ``"all"``. By default the current device, which is the CPU if there is no GPU.
    ``workers``, ``standby``: processes for each device. A standby is loaded, and takes over at once.
    ``concurrency``: how many requests a worker runs at once. Above 1 the model must be thread-safe.
    ``timeout``, ``load_timeout``: seconds that a request, or ``load``, may run before its worker is killed.
    ``idle``: quiet seconds after which the service leaves the GPU, until the next request. With it, or
    with ``"needed"``, the service also makes room for its neighbours.
    ``queue``, ``queue_bytes``: how much may wait, from all clients. No call or result may be larger.
    ``cpu_load``: the loader for workers on the CPU, if it is not ``load``.
    ``preload``: modules to import once, before workers are forked. By default the frameworks in use.
    ``warmup``: a tuple of arguments that each worker runs before it counts as ready, or a function of
    what ``load`` returned.
    ``max_requests``, ``max_host_memory``: a worker that is past either is replaced, between requests.

    It also takes the options of ``guard`` and the settings of ``configure``. ``limit`` is for the whole
    service on each device.
    """

    @overload
    def __init__(
        self,
        load: Callable[[Device], Callable[P, Coroutine[Any, Any, R]]],
        **options: Unpack[Options],
    ) -> None: ...
    @overload
    def __init__(self, load: Callable[[Device], Callable[P, R]], **options: Unpack[Options]) -> None: ...
    # With `object` for T, mypy would find the overloads ambiguous for any model whose types hold an Any.
    @overload
    def __init__(self, load: Callable[[Device], T], **options: Unpack[Options]) -> None: ...
    @overload
    def __init__(self, load: str, **options: Unpack[Options]) -> None: ...
    def __init__(
        self,
        load: Loader,
        *,
        devices: object = None,
        workers: int = 1,
        standby: int = 0,
        concurrency: int = 1,
        timeout: float | None = None,
        load_timeout: float | None = 600,
        idle: float | str | None = None,
        queue: int = 1024,
        queue_bytes: int | str = "1GiB",
        cpu_load: Loader | None = None,
        preload: str | Iterable[str] | None = None,
        warmup: tuple[Any, ...] | Callable[[Any], object] | str | None = None,
        max_requests: int | None = None,
        max_host_memory: int | str | None = None,
        **options: Any,
    ) -> None:
        read = partial(
            read_settings,
            devices=devices,
            workers=workers,
            standby=standby,
            concurrency=concurrency,
            timeout=timeout,
            load_timeout=load_timeout,
            idle=idle,
            queue=queue,
            queue_bytes=queue_bytes,
            cpu_load=cpu_load,
            preload=preload,
            warmup=warmup,
            max_requests=max_requests,
            max_host_memory=max_host_memory,
            options=options,
        )
        self._read_settings = read
        make_owner = self._origin_maker()
        make_origin = substitutes[-1] if substitutes else lambda load, read: make_owner(read(load))
        # Even the settings wait for the start, since they may name a GPU that a CPU worker cannot see.
        super().__init__(Handle(name_of(load), partial(make_origin, load, read)))
        if not is_imported_by_a_service():
            self._handle.name = self._handle.start().name

    def wait_ready(self, timeout: float | None = None) -> Self:
        """Waits for every worker and standby, waking the service if it is asleep.

        It raises ``Unavailable``, caused by the error, if ``load`` keeps failing, and ``DeadlineExceeded``
        once ``timeout`` has passed.
        """
        return (
            self
            if self._handle.session is None and is_imported_by_a_service()
            else super().wait_ready(timeout)
        )

    def reload(self, load: Loader | None = None, timeout: float | None = None) -> Self:  # type: ignore[override]
        """Makes the next version, from the code on disk now and with new shared weights, and waits for it.

        The old one serves until the new one has loaded, and finishes what it has begun. If the new one does
        not load, the old one goes on and this raises ``Unavailable``. ``load`` replaces the loader.
        """
        files, preload = [File(code.create())], None
        if load is not None:
            settings = self._read_settings(load)
            files, preload = [*files, processes.seal(settings.recipe)], settings.preload
        return self._await(protocol.Reload(0, preload), files, timeout)

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError(
            "A Service cannot be pickled. It works in the process that made it, and in its forks."
        )

    def _describe(self) -> str:
        name = "" if self._handle.name == "Service" else f" {self._handle.name}"
        return f"<Service{name}, {self.health().state}>"

    def _origin_maker(self) -> Callable[[Settings], Owner]:
        return partial(Owner, listener=None)

    def _look(self) -> tuple[health.Health, status.Page | None]:
        handle, session = self._handle, self._handle.session
        if session is None:
            return health.without_workers("closed" if handle.is_closed else "asleep"), None
        state = (
            "closed"
            if handle.is_closed
            else "failed"
            if session.refusal and isinstance(session.origin, Owner)
            else None
        )
        connection = session.connection
        try:
            connection = connection or (
                None if state or isinstance(session.origin, Owner) else session.connect()
            )
        except Unavailable:  # This is a forked child, and it is too late to connect.
            state = "closed"
        page = (connection and connection.page) or session.origin.page  # type: ignore[union-attr]
        found = health.read(page, len(session.held) + (connection.unread() if connection else 0), state)
        if session.ended.is_set():
            found = dataclasses.replace(
                found, workers=(), queued=0, running=0, shared_bytes=0, oldest_running=None
            )
        return found, page


class ListeningService(Service[..., Any]):
    """For ``oakum serve``: other programs of this user can connect to it."""

    def __init__(
        self, load: Loader, listener: socket.socket | None, *, is_recorded: bool = False, **options: Any
    ) -> None:
        self._listener, self._is_recorded = listener, is_recorded
        super().__init__(load, **options)

    def _origin_maker(self) -> Callable[[Settings], Owner]:
        listener, is_recorded = self._listener, self._is_recorded

        def make(settings: Settings) -> Owner:
            settings.plan.reports_requests = is_recorded
            return Owner(settings, listener)

        return make

    def bequeath(self) -> list[File]:
        """What ``adopt`` needs, in a program that this one starts."""
        return self._handle.start().origin.bequeath()  # type: ignore[union-attr]


def adopt(forks: File, page: File, plan: File) -> Client[..., Any]:
    """The service of the program that started this one, as a fork of that program would have it."""
    origin = Parent(Socket(forks.detach()), processes.read_sealed(plan), status.Page(page))
    service: Service[..., Any] = object.__new__(Service)
    Client.__init__(service, Handle(origin.name, lambda: origin))
    service._handle.start()
    service.health()  # It connects.
    return service
