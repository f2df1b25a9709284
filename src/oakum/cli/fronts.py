"""``oakum serve --http``: the processes that speak HTTP. Each is an ordinary client of the service."""

import contextlib
import importlib.util
import logging
import os
import re
import resource
import socket
import subprocess
import sys
import time
from typing import Any, NoReturn

from oakum.cli import logs
from oakum.core.errors import Unavailable
from oakum.core.events import Event
from oakum.service import processes
from oakum.service.client.service import ListeningService, adopt
from oakum.service.transport.channel import File

_MOST = 128
# One that dies as it starts must not be replaced in a tight loop.
_RESTART_SECONDS = 1.0
_EXIT_SECONDS = 2.0
# Above a load balancer's usual minute, so that this end never closes a connection that is about to be used.
_KEEP_ALIVE_SECONDS = 75

_log = logging.getLogger("oakum.serve")


class Fronts:
    """Takes the port when it is made. ``options`` are those of ``App``."""

    def __init__(self, address: str, count: int, options: dict[str, Any], *, no_auth: bool) -> None:
        from oakum.core.counts import whole_number
        from oakum.service.client.remote import connect

        try:
            from oakum.http import access, app

            importlib.import_module("uvicorn")
        except ModuleNotFoundError as error:
            raise Unavailable(
                f"--http needs {error.name}. Install it with: pip install 'oakum[http]'"
            ) from None
        host, port = _read_address(address)
        has_token = bool(os.environ.get(app.TOKEN_VARIABLE, "").strip())
        if has_token and no_auth:
            raise ValueError(f"--no-auth and {app.TOKEN_VARIABLE} contradict each other. Leave one out.")
        if not (has_token or no_auth or access.is_loopback(host)):
            raise ValueError(
                f"Other machines may reach {host}, so set a token in {app.TOKEN_VARIABLE}, or pass --no-auth."
            )
        self._options: dict[str, Any] = options | {"any_host": no_auth}
        with connect("/unused") as client:  # A wrong option is refused here, and not in each front.
            app.App(client, **self._options)
        self._sockets = _listen(host, port, whole_number("http_workers", count, 1, _MOST))
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self._sockets[0].getsockname()[1]}"
        self._processes: dict[socket.socket, tuple[subprocess.Popen[bytes], float]] = {}

    def tend(self, service: ListeningService) -> float | None:
        """Starts those that are missing, from the main thread. Returns the seconds until the next call.

        Connections to a dead one's socket wait there for its successor.
        """
        for listener in self._sockets:
            process, began = self._processes.get(listener, (None, -_RESTART_SECONDS))
            if process is not None and process.poll() is None:
                continue
            if time.monotonic() < began + _RESTART_SECONDS:
                return _RESTART_SECONDS / 10
            if process is not None:
                _log.error(
                    "The HTTP front (pid %d) %s.", process.pid, processes.describe_exit(process.returncode)
                )
            settings = processes.seal((self._options, logging.getLogger().level))
            files = [File(os.dup(listener.fileno())), settings, *service.bequeath()]
            self._processes[listener] = processes.launch(__name__, files, sys.path), time.monotonic()
        return None

    def stop(self) -> None:
        """They give up the port, and finish the requests that they have."""
        for listener in self._sockets:
            listener.close()
        for process, _ in self._processes.values():
            process.terminate()

    def wait(self) -> None:
        for process, _ in self._processes.values():
            # One that was still starting has not heard.
            while process.poll() is None:
                process.terminate()
                time.sleep(0.02)

    def close(self) -> None:
        """Once the service has closed, they have only their last errors to send."""
        self.stop()
        deadline = time.monotonic() + _EXIT_SECONDS
        for process, _ in self._processes.values():
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(0.0, deadline - time.monotonic()))
            process.kill()
            process.wait()


def main(server: int, listener: int, settings: int, *inherited: int) -> NoReturn:
    processes.take_role("oakum-http")
    processes.die_with(server)
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    options, level = processes.read_sealed(File(settings))
    logs.start(level)
    logging.getLogger("uvicorn").setLevel(max(level, logging.WARNING))
    logging.getLogger("oakum").addFilter(_is_news)
    import uvicorn

    from oakum.http import App

    app = App(adopt(*map(File, inherited)), **options)
    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="none",
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
    )
    uvicorn.Server(config).run([socket.socket(fileno=listener)])
    logging.shutdown()
    os._exit(0)


def _is_news(record: logging.LogRecord) -> bool:
    """The server logs the events that all clients get."""
    event = record.args[0] if isinstance(record.args, tuple) and record.args else None
    return not isinstance(event, Event) or (event.request_id is not None and event.kind != "restart")


def _read_address(text: str) -> tuple[str, int]:
    found = re.fullmatch(r"(?:http://)?(?:(\[[^\]]+\]|[^:/\s]*)\s*:\s*)?(\d{1,5})/?", text.strip().lower())
    if not found or int(found[2]) > 65535:
        raise ValueError(f"--http must be PORT or HOST:PORT, such as 8000 or [::1]:8000, not {text!r:.80}.")
    return (found[1] or "127.0.0.1").strip("[]"), int(found[2])


def _listen(host: str, port: int, count: int) -> list[socket.socket]:
    """The kernel spreads connections evenly over a socket for each front."""
    options: dict[str, Any] = {
        "family": socket.AF_INET6 if ":" in host else socket.AF_INET,
        "backlog": socket.SOMAXCONN,
    }
    try:
        first = socket.create_server(
            (host, port), **options
        )  # Unshared, so it fails if another has the port.
        if count == 1:
            return [first]
        with first:
            address = first.getsockname()[:2]
        return [socket.create_server(address, reuse_port=True, **options) for _ in range(count)]
    except (OSError, TypeError) as error:  # The second is for a name that IDNA cannot encode.
        reason = str(getattr(error, "strerror", None) or error).partition(" (")[0]
        raise Unavailable(f"HTTP cannot be served at {host!r:.80}, port {port}: {reason}.") from None
