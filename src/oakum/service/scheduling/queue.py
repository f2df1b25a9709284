"""The one queue. Within a priority, clients take turns, and each one's requests keep their order."""

import heapq
import itertools
import math
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field

from oakum.core.sizes import format_size
from oakum.service.protocol import CPU, Cap, Problem, Rules
from oakum.service.scheduling.state import Client, Request


@dataclass(eq=False, slots=True)
class Route:
    """Requests that the same workers can take, under the same rules. A service has few."""

    rules: Rules
    devices: tuple[str, ...]
    """The CPU comes last, if it only takes the overflow."""
    diversion: tuple[str, str] | None = None
    """Which GPU a request leaves and why, if it runs on the CPU."""
    problem: Problem | None = None
    """Why they can run nowhere."""
    is_starting: bool = False
    is_for_suspects: bool = False
    priority: int = 0
    clients: OrderedDict[Client, OrderedDict[Request, None]] = field(default_factory=OrderedDict)

    def cap(self, device: str) -> Cap | None:
        return self.rules.cpu_slots if device == CPU else self.rules.slots

    def head(self) -> Request:
        return next(iter(next(iter(self.clients.values()))))


class Queue:
    """Adding and taking cost the same however many requests and clients there are."""

    def __init__(self, most: int, most_bytes: int) -> None:
        self.length = self.bytes = 0
        self.routes: dict[Route, None] = {}
        """Those with a request waiting."""
        self._most, self._most_bytes = most, most_bytes
        self._clients: dict[Client, None] = {}
        self._turns = itertools.count(1)
        self._expiries: list[tuple[float, int, int, Request]] = []

    def __iter__(self) -> Iterator[Request]:
        """Oldest first."""
        waiting = (request for client in self._clients for request in client.waiting)
        return iter(sorted(waiting, key=lambda request: request.serial))

    def add(self, request: Request, route: Route, *, first: bool = False) -> None:
        client = request.client
        if not client.waiting:
            self._clients[client] = None
            client.turn = client.turn or next(self._turns)
        if (line := route.clients.get(client)) is None:
            line = route.clients[client] = OrderedDict()
        line[request] = client.waiting[request] = self.routes[route] = None
        if first:
            line.move_to_end(request, last=False)
            route.clients.move_to_end(client, last=False)
        request.route = route
        self.length += 1
        self.bytes += request.size
        client.waiting_bytes += request.size
        if request.expires != math.inf:
            heapq.heappush(self._expiries, (request.expires, request.serial, next(self._turns), request))
            if len(self._expiries) > 2 * self.length + 64:  # Most have left, and must not pile up.
                self._expiries = sorted(entry for entry in self._expiries if _is_current(entry))

    def remove(self, request: Request) -> None:
        client, route, request.route = request.client, request.route, None
        line = route.clients[client]
        del line[request], client.waiting[request]
        if not line:
            del route.clients[client]
            if not route.clients:
                del self.routes[route]
        if not client.waiting:
            del self._clients[client]
        self.length -= 1
        self.bytes -= request.size
        client.waiting_bytes -= request.size

    def in_turn(self, device: str) -> list[Request]:
        """The next request of each route that leads to the device. Within a priority, suspects come first."""
        heads = [route.head() for route in self.routes if device in route.devices]
        heads.sort(key=lambda each: (-each.priority, not each.is_suspect, each.client.turn, each.serial))
        return heads

    def take(self, request: Request) -> None:
        """Its client goes to the back."""
        client = request.client
        for route in self.routes:
            if client in route.clients:
                route.clients.move_to_end(client)
        client.turn = next(self._turns)
        self.remove(request)

    def next_expiry(self) -> float:
        while self._expiries and not _is_current(self._expiries[0]):
            heapq.heappop(self._expiries)
        return self._expiries[0][0] if self._expiries else math.inf

    def take_expired(self, now: float) -> tuple[Request, Route] | None:
        if self.next_expiry() > now:
            return None
        request = heapq.heappop(self._expiries)[-1]
        route = request.route
        self.remove(request)
        return request, route

    def why_full(self, size: int) -> str | None:
        if self.length >= self._most:
            return f"{self.length} requests are waiting, and queue={self._most}"
        if self.bytes + size > self._most_bytes:
            return (
                f"its {format_size(size)} would join {format_size(self.bytes)} that are waiting, and "
                f"queue_bytes is {format_size(self._most_bytes)}"
            )
        return None

    def find_excess(self, request: Request) -> Request | None:
        """What to drop from the full queue for that request, if anything.

        The newest of the lowest priority, or else of the client that has more than is fair.
        """
        own = request.client
        for route in sorted(self.routes, key=lambda route: route.priority):
            if route.priority < request.priority and not route.is_for_suspects:
                longest = max(route.clients.values(), key=len)
                newest = (each for each in reversed(longest) if not each.has_run_before)
                if excess := next(newest, None):
                    return excess
        if self.length >= self._most:
            largest = max(self._clients, key=lambda client: len(client.waiting))
            is_unfair = len(largest.waiting) > len(own.waiting) + 1
        else:
            largest = max(self._clients, key=lambda client: client.waiting_bytes, default=own)
            is_unfair = len(largest.waiting) > 1 and largest.waiting_bytes > own.waiting_bytes + request.size
        newest = (
            each
            for each in reversed(largest.waiting)
            if not each.has_run_before and each.priority <= request.priority
        )
        return next(newest, None) if is_unfair else None


def _is_current(entry: tuple[float, int, int, Request]) -> bool:
    return entry[-1].route is not None and entry[-1].expires == entry[0]
