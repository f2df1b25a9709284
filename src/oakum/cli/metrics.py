"""``oakum serve --metrics-port``: the HTTP server."""

import contextlib
import socket
import socketserver
import sys
import threading

from oakum.core.errors import Unavailable
from oakum.service.client.service import Service

try:
    from oakum.integrations.prometheus import Collector
except ModuleNotFoundError as error:
    raise Unavailable(str(error)) from None

from prometheus_client import CollectorRegistry, MetricsHandler


class _Handler(MetricsHandler):
    # A peer that connects and says nothing would otherwise keep its thread and its descriptor for good.
    timeout = 10.0
    server: "MetricsServer"

    def do_GET(self) -> None:
        probe = self.path.partition("?")[0].rstrip("/")
        if probe not in ("/ready", "/live"):
            return super().do_GET()
        health = self.server.service.health()
        passes = health.ok if probe == "/ready" else health.state != "failed"
        self.send_response(200 if passes else 503)
        self.send_header("Content-Type", "text/plain")
        self.end_headers()
        self.wfile.write(f"{health.state}\n".encode())


class MetricsServer(socketserver.ThreadingTCPServer):
    """Takes the port when it is made, and answers from ``start`` until ``close``."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = socket.SOMAXCONN

    def __init__(self, host: str, port: int) -> None:
        host = host.strip().removeprefix("[").removesuffix("]")
        if not host:
            raise ValueError("metrics_host is empty. Write 0.0.0.0 to listen on every address.")
        self._registry = CollectorRegistry()
        self._is_serving = False
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__((host, port), _Handler.factory(self._registry))
        except (OSError, TypeError) as error:  # The second is for a name that IDNA cannot encode.
            reason = getattr(error, "strerror", error)
            raise Unavailable(f"Metrics cannot be served at {host!r:.80}, port {port}: {reason}.") from None
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self.socket.getsockname()[1]}/metrics"

    def start(self, service: Service) -> None:
        self.service = service
        self._registry.register(Collector(service, memory=False))
        threading.Thread(target=self.serve_forever, name="oakum-metrics", daemon=True).start()
        self._is_serving = True

    def close(self) -> None:
        if self._is_serving:
            self._is_serving = False
            with contextlib.suppress(OSError):
                self.socket.shutdown(socket.SHUT_RDWR)  # Its thread would look up only twice a second.
            self.shutdown()
        self.server_close()

    def handle_error(self, request: object, client_address: object) -> None:
        if not isinstance(sys.exception(), ConnectionError):  # A load balancer's check hangs up rudely.
            super().handle_error(self.socket, client_address)
