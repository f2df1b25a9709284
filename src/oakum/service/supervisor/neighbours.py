"""Speaks for the service among its neighbours, on each GPU."""

import time
from dataclasses import dataclass, field
from functools import partial

from oakum import _native
from oakum.service.protocol import Plan
from oakum.service.scheduling.scheduler import Scheduler
from oakum.service.supervisor.loop import Loop


@dataclass(slots=True)
class _Place:
    listing: _native.Listing = field(default_factory=_native.Listing)
    card: str | None = None
    """The UUID, once a worker has told it."""
    watched: int = -1


class Neighbours:
    def __init__(self, loop: Loop, scheduler: Scheduler, plan: Plan) -> None:
        self._loop, self._scheduler, self._plan = loop, scheduler, plan
        self._places: dict[str, _Place] = {}

    def group(self, device: str) -> int:
        """By which the neighbours know that a worker is this service's."""
        if device not in self._places:
            self._places[device] = _Place()
        return self._places[device].listing.id

    def note_card(self, device: str, card: str) -> None:
        if device in self._places:
            self._places[device].card = card
            self.publish()

    def publish(self) -> None:
        for device, place in self._places.items():
            if place.card is not None:
                place.listing.publish([self._entry(device, place.card, place.listing.id)])
                self._watch(device, place)

    def close(self) -> None:
        while self._places:
            place = self._places.popitem()[1]
            self._loop.watch(place.watched, None)
            place.listing.withdraw()

    def _watch(self, device: str, place: _Place) -> None:
        """A pipe that a cleaner has removed is made anew, perhaps under the same number."""
        self._loop.watch(place.watched, None)
        place.watched = place.listing.pipe
        if place.watched >= 0:
            self._loop.watch(place.watched, partial(self._listen, device))

    def _listen(self, device: str) -> None:
        askers = self._places[device].listing.askers()
        for asker, deadline, parks in sorted(askers, key=lambda each: each[2])[:1]:  # Whoever needs the most.
            self._scheduler.leave_for(asker, device, deadline, time.monotonic(), parks=parks)
        self.publish()

    def _entry(self, device: str, card: str, group: int) -> _native.Entry:
        entry, versions = _native.Entry(), self._scheduler.versions
        standing = self._scheduler.standing(device, time.monotonic())
        entry.role, entry.group, entry.card, entry.name = _native.Role.service, group, card, self._plan.name
        entry.state, entry.has_idle = _native.Whereabouts[standing.state], self._plan.idle is not None
        entry.since, entry.quiet_since, entry.obstacle = (
            standing.since,
            standing.quiet_since,
            standing.obstacle,
        )
        entry.on_card = entry.weights = sum(version.pools[device].shared_bytes for version in versions)
        entry.on_host = sum(version.source.store.parked_bytes(device) for version in versions)
        return entry
