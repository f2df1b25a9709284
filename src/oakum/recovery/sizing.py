"""Remembers how many items fitted in one piece, and decides when to try more."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from time import monotonic

from oakum.devices.device import Device

# A probe that fails wastes an attempt, so each failure doubles the calls until the next.
_FIRST_PATIENCE = 8
_MOST_PATIENCE = 32
_MOST_SECONDS = 60.0
# With this much more free memory than when the size was learned, there is no need to wait.
_ROOMIER = 1.5


def fit_key(device: Device, width: int) -> Hashable:
    """Items of ``width`` array elements share a size with those within a factor of two."""
    return device, width.bit_length()


@dataclass(slots=True)
class Fit:
    size: int
    room: int
    """The memory that calls could have when a larger piece failed."""
    patience: int = _FIRST_PATIENCE
    calls: int = 0
    learned: float = field(default_factory=monotonic)

    def is_time_to_probe(self, room: int) -> bool:
        """Asked once for each call that is larger than ``size``."""
        self.calls += 1
        return (
            self.calls > self.patience
            or room > self.room * _ROOMIER
            or monotonic() - self.learned > _MOST_SECONDS
        )

    def after_failed_probe(self, size: int, room: int) -> "Fit":
        patience = _FIRST_PATIENCE if size > self.size else min(2 * self.patience, _MOST_PATIENCE)
        return Fit(size, room, patience)

    def after_good_probe(self, size: int) -> "Fit":
        """Nothing failed, so the next call goes on probing."""
        return Fit(max(size, self.size), self.room, calls=_FIRST_PATIENCE)
