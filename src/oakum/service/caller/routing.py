"""Which devices a request may run on, and which worker takes it."""

import math

from oakum.service.caller.link import Link
from oakum.service.caller.request import Request
from oakum.service.messages import CPU, Problem, Rules, Status

_ONLY_CPU = frozenset({CPU})

# Items for each worker, so that one slow item holds up the others only after a while.
_MAP_DEPTH = 4


class Router:
    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self.active: list[Link] = []
        self.status: Status | None = None
        self._devices = self._up = frozenset[str]()

    def update(self, status: Status | None, active: list[Link]) -> None:
        self.status, self.active = status, active
        self._devices = frozenset(status.devices if status else ())
        self._up = self._devices.difference(status.down if status else ())

    def plan(self, request: Request) -> Problem | None:
        """Sets its rules, places and expiry. Returns the reason if it can run nowhere."""
        status = self.status
        rules = request.rules = status.methods.get(request.method, self._rules) if status else self._rules
        wait = rules.wait if request.own_wait is None else request.own_wait
        request.expires = math.inf if wait is None or request.has_overflowed else request.arrived + wait
        if status is None:
            request.places = frozenset()
            if wait == 0 and "busy" in rules.fallback:
                request.expires = math.inf
            return None
        if request.pinned == CPU:
            request.places = _ONLY_CPU
            return status.down.get(CPU)

        wanted, places = self._devices, self._up
        if request.pinned is not None or rules.devices is not None:
            # A GPU that the service does not have was chosen for some other work of the caller's.
            chosen = wanted & {request.pinned} or wanted & (rules.devices or wanted)
            wanted = chosen or wanted
            places = places & wanted
        request.diversion = None
        if not places:
            source = min(wanted)
            if not rules.fallback or CPU in status.down:
                return status.down[source]
            places, request.diversion = _ONLY_CPU, (source, "unavailable")
        elif request.has_overflowed and CPU not in places and CPU not in status.down:
            places, request.diversion = places | _ONLY_CPU, (min(places), "busy")
        elif wait == 0 and "busy" in rules.fallback and self._is_starting(places):
            request.expires = math.inf  # A GPU that is only starting is not busy.
        request.places = places
        return None

    def find_idle(self, request: Request) -> Link | None:
        """The worker that has waited longest, and a GPU's before one that is only a fallback."""
        found = None
        for link in self.active:
            if link.sent or link.place not in request.places or self._is_capped(request, link):
                continue
            if found is None or _rank(link, request) < _rank(found, request):
                found = link
        return found

    def find_busy(self, request: Request) -> Link | None:
        """A worker that may hold the request in its socket, so as to start on it with no pause."""
        if request.expires != math.inf or request.has_overflowed or "busy" in request.rules.fallback:
            return None
        found = None
        for link in self.active:
            if len(link.sent) == 1 and link.place in request.places and _slots(request, link) is None:
                (running,) = link.sent.values()
                if not running.is_stream and (found is None or link.last_ticket < found.last_ticket):
                    found = link
        return found

    def may_be_stranded(self, request: Request) -> bool:
        """Whether it could outstay its ``wait``, or miss a free worker, behind another caller's request."""
        is_shared = self.status is not None and self.status.is_shared
        return is_shared and (request.expires != math.inf or len(self.active) > 1)

    def window(self, method: str, own_wait: float | None) -> int:
        """How many of a ``map``'s items to have in flight. They must not use up each other's ``wait``."""
        rules = self.status.methods.get(method, self._rules) if self.status else self._rules
        wait = rules.wait if own_wait is None else own_wait
        if wait is None or wait == math.inf or "busy" in rules.fallback:
            return _MAP_DEPTH * (len(self.active) + 1)
        workers = sum(link.place in self._devices for link in self.active)
        return max(1, min(workers, (rules.slots or rules.cpu_slots or workers) * len(self._devices)))

    def _is_starting(self, places: frozenset[str]) -> bool:
        assert self.status is not None
        return self.status.state == "starting" or places.isdisjoint(self.status.awake)

    def _is_capped(self, request: Request, link: Link) -> bool:
        rules, slots = request.rules, _slots(request, link)
        if slots is None:
            return False
        peers = (other for peer in self.active if peer.place == link.place for other in peer.sent.values())
        if rules is self._rules:
            return sum(other.rules is rules for other in peers) >= slots
        return sum(other.method == request.method for other in peers) >= slots


def _slots(request: Request, link: Link) -> int | None:
    return request.rules.cpu_slots if link.place == CPU else request.rules.slots


def _rank(link: Link, request: Request) -> tuple[bool, bool, int]:
    return link.is_taken(), request.diversion is not None and link.place == CPU, link.last_ticket
