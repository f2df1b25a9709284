"""A guard's options, checked and in one form."""

import math
import numbers
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from typing import Any, Literal

from oakum.core.counts import whole_number
from oakum.core.spelling import suggest
from oakum.devices.device import Device, device
from oakum.recovery.slots import Slots, make_private

FALLBACKS = ("out_of_memory", "busy", "context_lost")

_ELSEWHERE = {
    "timeout": "Only a Service can stop a call that is running. wait= bounds the time in the queue.",
    "limit": "A limit is for the whole process: use oakum.install(limit=...), or `oakum run --limit`.",
}


@dataclass(frozen=True, slots=True)
class Policy:
    """What ``guard`` was given. A guarded function has it as ``.policy``."""

    slots: Slots | None
    devices: tuple[Device, ...] | Literal["all"] | None
    fallback: frozenset[str]
    cpu_slots: Slots | None
    wait: float | None
    cost: Callable[..., Any] | None
    split: tuple[str, ...]
    result_device: Device | None
    retry: bool

    def options(self) -> dict[str, Any]:
        """Keywords with which ``guard`` makes the same policy."""
        return {name: getattr(self, name) for name in OPTIONS}


OPTIONS = tuple(field.name for field in fields(Policy))


def read_policy(
    *,
    slots: object = None,
    devices: object = None,
    fallback: object = (),
    cpu_slots: object = None,
    wait: object = None,
    cost: object = None,
    split: object = None,
    result_device: object = None,
    retry: object = True,
) -> Policy:
    """Raises ``ValueError``, naming the option, for a wrong one. It does not look for GPUs."""
    if cost is not None and not callable(cost):
        raise ValueError(f"cost must be a function of the call's arguments that gives bytes, not {cost!r}.")
    if not isinstance(retry, bool):
        raise ValueError(f"retry must be True or False, not {retry!r}.")
    reasons = _fallback(fallback)
    return Policy(
        slots=_slots("slots", slots),
        devices=_devices(devices),
        fallback=reasons,
        cpu_slots=_slots("cpu_slots", cpu_slots),
        wait=_wait(0 if wait is None and "busy" in reasons else wait),
        cost=cost,
        split=tuple(dict.fromkeys(_words("split", split))),
        result_device=None if result_device is None else _device("result_device", result_device),
        retry=retry,
    )


def refuse_unknown(options: Iterable[str]) -> None:
    for name in options:
        way_out = _ELSEWHERE.get(name) or suggest(name, OPTIONS, f"Its options are {', '.join(OPTIONS)}.")
        raise ValueError(f"guard has no option {name!r}. {way_out}")


def _slots(name: str, value: object) -> Slots | None:
    return value if value is None or isinstance(value, Slots) else make_private(whole_number(name, value))


def _words(name: str, value: object) -> list[str]:
    """One name, several, or several in one text with commas."""
    if value is None:
        return []
    words = (
        value.split(",") if isinstance(value, str) else list(value) if isinstance(value, Iterable) else None
    )
    if words is None or not all(isinstance(word, str) for word in words):
        raise ValueError(f"{name} must be a name or several names, not {value!r}.")
    return [word.strip() for word in words]


def _fallback(value: object) -> frozenset[str]:
    if isinstance(value, bool):
        return frozenset(FALLBACKS if value else ())
    reasons = {re.sub(r"[\s-]+", "_", word.lower()): word for word in _words("fallback", value)}
    for reason, word in reasons.items():
        if reason not in FALLBACKS:
            raise ValueError(f"fallback must be True or any of {', '.join(FALLBACKS)}, not {word!r}.")
    return frozenset(reasons)


def _wait(value: object) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) >= 0:
        raise ValueError(f"wait must be a number of seconds, 0 or more, not {value!r}.")
    return float(value) if value < 1e9 else math.inf


def _device(name: str, spec: Any) -> Device:
    try:
        return device(spec)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must name a device: {error}") from None


def _devices(value: object) -> tuple[Device, ...] | Literal["all"] | None:
    if value is None:
        return None
    if isinstance(value, str) and value.strip().lower() == "all":
        return "all"
    specs = value.split(",") if isinstance(value, str) else value if isinstance(value, Iterable) else [value]
    devices = tuple(dict.fromkeys(_device("devices", spec) for spec in specs))
    if not devices:
        raise ValueError('devices is empty. Name at least one, or pass "all", which also works with no GPU.')
    return devices
