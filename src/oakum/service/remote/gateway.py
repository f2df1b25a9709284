"""The server's side of the socket. Each connection has a thread, so that a bad one costs only itself."""

import contextlib
import dataclasses
import itertools
import logging
import os
import socket
import threading
import time
from collections import Counter, deque

import oakum
from oakum.core.events import Event, on_event
from oakum.service.client import Service
from oakum.service.health import Health
from oakum.service.remote import usage
from oakum.service.remote.address import Listener
from oakum.service.remote.channel import PATIENCE, Channel
from oakum.service.remote.framing import BadFrame, Message, encode

#: A client reports ten times in this. One that is silent for so long may be holding a worker in a stream.
STALL_SECONDS = 10.0
# A drain waits this long for a client that had no requests when it last spoke.
_IDLE_STALL_SECONDS = 2.0
_CATCH_UP_SECONDS = 1.5

# Each takes two descriptors here, and a process often gets only 1024.
_MOST_CLIENTS = 256
_RECENT_FAULTS = 10
_LONGEST_MESSAGE = 20_000
_LINES_PER_MINUTE = 10

_COUNTS = ("completed", "failed", "retries", "splits", "fallbacks")
_FAULTS = ("context_lost", "worker_died", "deadline_exceeded", "unresponsive", "supervisor_died")

_log = logging.getLogger("oakum.serve")


@dataclasses.dataclass(eq=False)
class _Client:
    channel: Channel
    number: int = dataclasses.field(default_factory=itertools.count(1).__next__)
    reports: int = 0
    queued: int = 0
    running: int = 0
    heard_at: float = dataclasses.field(default_factory=time.monotonic)


class Gateway:
    """Lets other processes of this user call ``service``, until ``drain``.

    ``timeline`` is the address of a recording, to which clients add their requests.
    """

    def __init__(self, service: Service, listener: Listener, timeline: str | None = None) -> None:
        self._timeline, self._identity = timeline, os.urandom(8).hex()
        self._service, self._session, self._listener = service, service._session, listener
        self.name = self._session.name
        self._changed = threading.Condition()
        self._clients: set[_Client] = set()
        self._counts: Counter[str] = Counter()
        self._faults: deque[Message] = deque(maxlen=_RECENT_FAULTS)
        self._complaints = (0, 0)  # The minute, and how many it has had.
        self._meter = usage.Meter()
        self._is_draining = False
        self._started = time.monotonic()
        self._stop_noting = on_event(self._note)
        threading.Thread(target=self._accept, name="oakum-gateway", daemon=True).start()

    def health(self) -> Health:
        """The service's, with the requests of every client as last reported."""
        own = self._service.health()
        with self._changed:
            totals = self._counts.copy()
            for client in self._clients:
                totals.update(queued=client.queued, running=client.running)
        # The reports are from different moments, so several may claim one worker.
        active = sum(worker.role == "active" for worker in own.workers)
        if active and (surplus := totals["running"] - active) > 0:
            totals.update(queued=surplus, running=-surplus)
        sums = {name: getattr(own, name) + count for name, count in totals.items()}
        health = dataclasses.replace(own, **sums)
        return dataclasses.replace(health, state="closed", ok=False) if self._is_draining else health

    def drain(self) -> None:
        """Gives up the socket, and tells each client to finish the requests that it has and hang up."""
        with self._changed:
            self._is_draining = True
            for client in self._clients:
                with contextlib.suppress(OSError):
                    client.channel.send(encode("drain"), seconds=0)
        self._stop_noting()
        with contextlib.suppress(OSError), self._listener.socket.dup() as accepting:
            self._listener.close()
            accepting.shutdown(socket.SHUT_RDWR)  # Closing alone does not wake the thread.

    def wait_drained(self, seconds: float) -> bool:
        def is_drained() -> bool:
            long_ago = time.monotonic() - _IDLE_STALL_SECONDS
            return not any(each.queued or each.running or each.heard_at > long_ago for each in self._clients)

        with self._changed:
            return self._changed.wait_for(is_drained, seconds)

    def _accept(self) -> None:
        while not self._is_draining:
            try:
                stream, _ = self._listener.socket.accept()
                threading.Thread(target=self._attend, args=(stream,), name="oakum-peer", daemon=True).start()
            except (OSError, RuntimeError) as error:  # Out of descriptors or threads, for now.
                if not self._is_draining:
                    self._complain(f"A connection could not be accepted: {error}.")
                    time.sleep(0.1)

    def _attend(self, stream: socket.socket) -> None:
        with contextlib.closing(Channel(stream)) as channel:
            try:
                self._converse(channel)
            except ConnectionError:
                pass
            except (BadFrame, OSError) as error:
                reason = "it stalled" if isinstance(error, TimeoutError) else error
                self._complain(f"Dropped the connection of pid {channel.pid}: {reason}.")
                # Its header tells a client of another protocol which one this is.
                self._refuse(channel, f"it dropped the connection, saying of this process that {reason}")

    def _converse(self, channel: Channel) -> None:
        if not channel.is_own_user:
            self._complain(f"Refused pid {channel.pid}, which belongs to user {channel.user}.")
            self._refuse(channel, f"it serves only user {os.geteuid()}")
        elif (greeting := channel.receive(PATIENCE)) is None:
            pass
        elif greeting["kind"] not in ("call", "status"):
            raise BadFrame("it sent no greeting")
        elif (theirs := greeting.get("version")) != oakum.__version__:
            versions = f"it runs Oakum {oakum.__version__}, and this process {theirs!s:.40}"
            self._refuse(channel, f"{versions}; install the same version for both")
        elif greeting["kind"] == "status":
            self._catch_up(greeting.get("after"))
            channel.send(encode("status", **self._status(bool(greeting.get("detailed")))))
        else:
            self._host(_Client(channel))

    def _refuse(self, channel: Channel, reason: str, *, is_passing: bool = False) -> None:
        with contextlib.suppress(OSError):
            channel.send(encode("refusal", reason=reason, is_passing=is_passing), seconds=0)

    def _host(self, client: _Client) -> None:
        with self._changed:  # So that a client has its welcome before any order to drain, and misses none.
            wire = self._welcome(client)
        if wire is None:
            return
        try:
            while (report := client.channel.receive(STALL_SECONDS)) is not None:
                self._hear(client, report)
        finally:
            with wire, contextlib.suppress(OSError):
                wire.shutdown(socket.SHUT_RDWR)  # The client's copy too, so the supervisor lets go of it.
            with self._changed:
                self._clients.remove(client)
                self._changed.notify_all()

    def _welcome(self, client: _Client) -> socket.socket | None:
        if self._is_draining:
            self._refuse(client.channel, "it is shutting down", is_passing=True)
            return None
        if len(self._clients) >= _MOST_CLIENTS:
            full = f"it has {_MOST_CLIENTS} clients, which is its limit; keep one for each process"
            self._refuse(client.channel, full)
            return None
        limits = self._session.limits
        terms = {**limits._asdict(), **limits.rules._asdict(), "fallback": sorted(limits.rules.fallback)}
        del terms["rules"]
        terms.update(
            server=self._identity, number=client.number, stall=STALL_SECONDS, timeline=self._timeline
        )
        try:
            wire = self._session.knock()
        except OSError as error:
            self._refuse(client.channel, f"its supervisor takes no callers ({error}); see its log")
            return None
        try:
            client.channel.send(encode("call", **terms), [wire.fileno()], seconds=0)
        except BaseException:
            wire.close()
            raise
        self._clients.add(client)
        return wire

    def _hear(self, client: _Client, report: Message) -> None:
        figures = {name: report.get(name, 0) for name in ("queued", "running", *_COUNTS)}
        are_counts = all(type(figure) is int and 0 <= figure < 1 << 53 for figure in figures.values())
        if report["kind"] != "report" or not are_counts:
            raise BadFrame("it sent a garbled report")
        with self._changed:
            client.queued, client.running = figures.pop("queued"), figures.pop("running")
            client.heard_at, client.reports = time.monotonic(), client.reports + 1
            self._counts.update(figures)

    def _catch_up(self, after: object) -> None:
        """Other threads read the asker's report and the supervisor's news, and may be a moment behind."""
        match after:
            case [int(number), int(reports), int(changed_at)]:
                deadline = time.monotonic() + _CATCH_UP_SECONDS
                while self._is_behind(number, reports, changed_at) and time.monotonic() < deadline:
                    time.sleep(0.001)

    def _is_behind(self, number: int, reports: int, changed_at: int) -> bool:
        status = connection.status if (connection := self._session.connection) else None
        with self._changed:
            has_unread = any(each.number == number and each.reports < reports for each in self._clients)
        return has_unread or (status.changed_at if status else 0) < changed_at

    def _status(self, detailed: bool) -> Message:
        health = self.health()
        status = dataclasses.asdict(health)
        if fault := status["last_fault"]:
            fault["message"] = fault["message"][:_LONGEST_MESSAGE]
        if not detailed:
            return status
        memory = self._meter.read(health.workers)
        for worker in status["workers"]:
            worker["memory"] = memory.workers.get(worker["pid"])
        limits = {}
        if (connection := self._session.connection) and (latest := connection.status):
            limits = {device: limit for device, (_, limit) in latest.memory.items()}
        return status | {
            "name": self.name,
            "pid": os.getpid(),
            "uptime": time.monotonic() - self._started,
            "clients": len(self._clients),
            "devices": {
                name: {**card._asdict(), "limit": limits.get(name)} for name, card in memory.cards.items()
            },
            "recent_faults": list(self._faults.copy()),
        }

    def _note(self, event: Event) -> None:
        is_fault = event.kind == "restart" and event.reason in _FAULTS
        if is_fault or (event.kind, event.reason) == ("retry", "load_failed"):
            message = ", ".join(f"{name}: {value!s:.400}" for name, value in event.details.items())
            fault = {"kind": event.reason, "time": event.time, "device": event.device, "message": message}
            self._faults.append(fault)

    def _complain(self, text: str) -> None:
        minute = int(time.monotonic() - self._started) // 60
        with self._changed:
            count = self._complaints[1] + 1 if self._complaints[0] == minute else 1
            self._complaints = minute, count
        if count <= _LINES_PER_MINUTE:
            _log.warning("%s%s", text, " No more are logged this minute." * (count == _LINES_PER_MINUTE))
