"""``oakum serve``: its life, from taking the socket to the end of the drain."""

import contextlib
import logging
import math
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from oakum.core.errors import OakumError, Unavailable
from oakum.service.address import Listener
from oakum.service.client.service import ListeningService, Loader, Service
from oakum.service.settings import name_of
from oakum.timeline.recording import Recording

if TYPE_CHECKING:
    from oakum.cli.fronts import Fronts

_STOPS = {signal.SIGTERM, signal.SIGINT}
_LOOK_SECONDS = 0.02
_YEAR = 365 * 86400

_log = logging.getLogger("oakum.serve")


def run(
    load: Loader,
    options: dict[str, Any],
    path: str | None,
    make_fronts: Callable[[], "Fronts"] | None,
    drain_timeout: float | None,
    metrics: tuple[str, int] | None,
    record: str | None,
) -> None:
    sys.path.insert(0, os.getcwd())  # Where workers look first for the module.
    with contextlib.ExitStack() as stack:
        # Whatever can be refused comes before the model is loaded.
        fronts = stack.enter_context(contextlib.closing(make_fronts())) if make_fronts else None
        listener = stack.enter_context(contextlib.closing(_listen(path))) if path else None
        server = None
        if metrics is not None:
            from oakum.cli.metrics import MetricsServer

            server = stack.enter_context(contextlib.closing(MetricsServer(*metrics)))
        if record is not None:
            recording = stack.enter_context(contextlib.closing(Recording(record)))
            recording.start()
        # Not sooner, since opening a file can wait for ever, and a signal must end that.
        signals = _Signals()
        service = ListeningService(
            load, listener.socket if listener else None, is_recorded=record is not None, **options
        )
        stack.callback(service.close, 0)
        if server is not None:
            server.start(service)
            _log.info("Metrics are at %s", server.url)
        places = " and ".join(filter(None, [path, fronts.url if fronts else None]))
        _log.info("Serving %s at %s, as pid %d.", name_of(load), places, os.getpid())

        _announce(service, service.wait_ready)
        while not (heard := signals.wait(fronts.tend(service) if fronts else None)) & _STOPS:
            if signal.SIGHUP in heard:
                _log.info("Loading the next version.")
                _announce(service, service.reload)
        if server is not None:
            server.close()  # A successor needs the port as well as the socket.
        if listener is not None:
            listener.close()
        _drain(service, fronts, signals, math.inf if drain_timeout is None else drain_timeout)
    _log.info("Stopped.")


class _Signals:
    """They go to a pipe, so that none breaks into the service's own code."""

    def __init__(self) -> None:
        self._pipe, far = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(far, warn_on_full_buffer=False)
        for number in (*_STOPS, signal.SIGHUP, signal.SIGCHLD):
            signal.signal(number, lambda *_: None)

    def wait(self, seconds: float | None) -> set[int]:
        return set(os.read(self._pipe, 256)) if select.select([self._pipe], [], [], seconds)[0] else set()


def _listen(path: str) -> Listener:
    try:
        return Listener(path)
    except OSError as error:
        raise Unavailable(f"No socket can be made in {os.path.dirname(path)}: {error.strerror}.") from None


def _announce(service: Service, wait: Callable[[], object]) -> None:
    def watch() -> None:
        try:
            wait()
        except OakumError as error:
            if service.health().state != "closed":
                _log.error("%s", error, exc_info=error.__cause__)
                _log.error("The service is %s. SIGHUP loads what is on disk then.", service.health().state)
        else:
            workers = (f"{each.role} {each.pid} on {each.device}" for each in service.health().workers)
            _log.info("Ready: %s.", ", ".join(workers))

    threading.Thread(target=watch, name="oakum-announce", daemon=True).start()


def _drain(service: Service, fronts: "Fronts | None", signals: _Signals, seconds: float) -> None:
    _log.info("Draining. Another signal stops at once.")

    def close() -> None:
        if fronts is not None:  # First, since a request whose body is still arriving has been accepted too.
            fronts.stop()
            fronts.wait()
        service.close(_YEAR)  # With a timeout, so that slow readers of streams get the whole of this one's.

    closing = threading.Thread(target=close, name="oakum-drain", daemon=True)
    closing.start()
    deadline = time.monotonic() + seconds
    while closing.is_alive():
        if signals.wait(_LOOK_SECONDS) & _STOPS or time.monotonic() >= deadline:
            health = service.health()
            _log.warning("Stopping with %d unfinished requests.", health.queued + health.running)
            return
