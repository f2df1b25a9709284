"""Frees what a failed attempt left on its device, down to ``per_device`` objects that have kept memory."""

import gc
from time import monotonic

from oakum import _native, frameworks
from oakum.devices import copies
from oakum.devices.device import Device, total_memory
from oakum.memory import caches

# A leak shows only against a reading from before the attempt. Readings may take this share of the time,
# averaged over this long, so only a very quick function is ever judged by the reading of an earlier call.
_SHARE_OF_TIME = 0.01
_AVERAGED_OVER_SECONDS = 1.0

_next_reading = _last_took = 0.0
_readings: dict[Device, int | None] = {}


def baseline(device: Device) -> int | None:
    """The bytes held on the device about now, or None if it has no ``per_device`` object to blame."""
    global _next_reading, _last_took
    now = monotonic()
    if now >= _next_reading:
        _readings[device] = caches.held_bytes(device._ordinal) if copies.any_copy(device) else None
        took = monotonic() - now
        # One reading that was held up must not put off the next for a hundred times as long.
        cost, _last_took = min(took, _last_took), took
        _next_reading = max(_next_reading, now - _AVERAGED_OVER_SECONDS) + cost / _SHARE_OF_TIME
    return _readings.get(device)


def capacity(device: Device) -> int:
    """The most that any call could ever have."""
    total = total_memory(device)
    limit = _native.pool_limit(device._ordinal, total)
    return total if limit is None else min(limit, total)


def room(device: Device) -> int:
    """What a call could have now, if every cache were emptied."""
    total = total_memory(device)
    limit = _native.pool_limit(device._ordinal, total)
    free = total - caches.held_bytes(device._ordinal)
    return free if limit is None else max(0, min(free, limit - caches.live_bytes(device._ordinal)))


def tidy(device: Device, *, collect: bool = True) -> int:
    """Empties every cache, and returns the bytes released.

    Collecting garbage takes a tenth of a second in a large program. Skip it if nothing more is held.
    """
    with caches.visiting(device._ordinal):
        frameworks.clear_pending_error()
        if collect:
            gc.collect()
    return caches.empty_cache(device._ordinal)


def has_grown(device: Device, before: int | None) -> bool:
    """Whether the device may hold more than ``before``."""
    return before is None or device.type == "cpu" or caches.held_bytes(device._ordinal) > before


def is_worth_reclaiming(device: Device, kept: int) -> bool:
    """Libraries load kernels and make workspaces on first use, which no rebuilding would undo."""
    return kept > max(1 << 20, min(total_memory(device) // 256, (room(device) + kept) // 8))


def drop_keepers(device: Device, since: int, before: int | None) -> tuple[list[str], int]:
    """If the tidied device holds more than ``before``, drops the objects used since the mark.

    Returns their names and the bytes kept. It is only meaningful if no other call used the device meanwhile.
    """
    if (built := copies.held_after_build(since, device)) is not None:
        before = built
    if before is None or not copies.used_since(since, device):
        return [], 0
    kept = caches.held_bytes(device._ordinal) - before
    if not is_worth_reclaiming(device, kept):
        return [], 0
    names = copies.drop_used_since(since, device)
    caches.empty_cache(device._ordinal)
    return names, kept
