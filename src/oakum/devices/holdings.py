"""Finds out who holds a device's memory, and why it ran out."""

import os
from dataclasses import dataclass

from oakum import _native
from oakum._native import CPU
from oakum.core.errors import OakumError
from oakum.core.sizes import format_size
from oakum.devices import machine, nvml
from oakum.devices.device import Device, total_memory
from oakum.memory import caches, counted

POOL = counted.POOL_NAME
REST = "Rest of this process"
OTHERS = "Other processes"
UNKNOWN = "Other libraries and processes"

# A holder with less than this share of the device is not worth blaming.
_NOTABLE = 0.1


@dataclass(frozen=True, slots=True)
class Holder:
    """Bytes that one party holds. ``cached`` is None where nothing tells its idle memory from its live."""

    name: str
    live: int
    cached: int | None = None


@dataclass(frozen=True, slots=True)
class Holdings:
    """One device's part of a report. The holders, the pool first, and ``free`` add up to ``total``.

    They add up to more by what is on the host: the ``spilled`` bytes, or all of the pool's when ``asleep``.
    ``claimed`` is what other libraries hold of the limit.
    ``free`` is None when it cannot be read, and then ``problem`` says why. ``processes`` are the other
    processes that NVML lists, as ``(pid, bytes)``, the largest first.
    """

    device: str
    name: str
    total: int
    free: int | None
    limit: int | None
    holders: tuple[Holder, ...]
    processes: tuple[nvml.Process, ...] = ()
    problem: str | None = None
    spilled: int = 0
    asleep: bool = False
    claimed: int = 0

    @property
    def _available(self) -> int:
        return (self.free or 0) + (self.holders[0].cached or 0)

    @property
    def _taken(self) -> int:
        """Of the limit."""
        return self.holders[0].live + self.claimed - self.spilled

    @property
    def room(self) -> int:
        """The most that the pool could still hand out."""
        if self.limit is None:
            return self._available
        return max(0, min(self._available, self.limit - self._taken))

    @property
    def is_tight(self) -> bool:
        """Whether the device, or the limit, is nearly used up."""
        if self.free is None:
            return False
        return self._available < _NOTABLE * self.total or self.room < _NOTABLE * min(
            self.limit or 0, self.total
        )

    def why(self, needed: int | None = None) -> str:
        """Why ``needed`` bytes, or an unknown amount, did not fit, and what to do about it."""
        if self.free is None:
            return self.problem or ""
        if needed is not None and needed > self.total:
            return (
                f"It is simply too large: {format_size(needed)} is more than all {format_size(self.total)} "
                f"of {self.device}. Work on smaller pieces."
            )
        if self.limit is not None and self._limit_binds(self.limit, needed):
            return (
                f"The limit of {format_size(self.limit)} leaves the pool {format_size(self.room)}, although "
                f"{self.device} has {format_size(self.free)} free.{self._claimant()} "
                "Raise the limit, or use smaller pieces."
            )
        size, blame = max(self._suspects())
        if size >= _NOTABLE * self.total or (needed is not None and needed > self.room):
            return blame
        return (
            f"It is simply too large: {format_size(self.room)} of {self.device} is available now, and the "
            "work needed more than that at once. Work on smaller pieces."
        )

    def _claimant(self) -> str:
        libraries = [holder for holder in self.holders if holder.name not in (POOL, REST, OTHERS, UNKNOWN)]
        if not (self.claimed and libraries):
            return ""
        size, name = max((holder.live + (holder.cached or 0), holder.name) for holder in libraries)
        return f" {name} holds {format_size(size)}."

    def _limit_binds(self, limit: int, needed: int | None) -> bool:
        if needed is not None and needed > limit:
            return True
        # Other libraries may not be held to the limit, and may be the ones that ran out.
        return limit - self._taken <= self._available and (needed or 0) <= self._available

    def _suspects(self) -> list[tuple[int, str]]:
        suspects = []
        for holder in self.holders:
            suspects.append((holder.live, self._blame_live(holder)))
            if holder.cached and holder.name != POOL:
                blame = (
                    f"{holder.name}'s cache holds {self._share(holder.cached)}, which no other library can "
                    "use. oakum.empty_cache() frees what it will give back; for the rest, lower that "
                    "library's own memory limit."
                )
                suspects.append((holder.cached, blame))
        return suspects

    def _blame_live(self, holder: Holder) -> str:
        share = self._share(holder.live)
        if holder.name == OTHERS:
            return f"Other processes hold {share}. Stop one of them, or use another device."
        if holder.name == UNKNOWN:
            return f"Other libraries or other processes hold {share}. Look for them with nvidia-smi."
        if holder.name == REST:
            return f"The rest of this process holds {share}. Drop other libraries' models and arrays."
        return f"Live data in {holder.name} takes {share}. Drop what is not needed, or run less at once."

    def _share(self, size: int) -> str:
        return f"{format_size(size)} of the {format_size(self.total)} on {self.device}"


def survey(device: Device) -> Holdings:
    """Makes no context, and does not raise for one that has faulted."""
    index, total = device._ordinal, total_memory(device)
    name = "host memory" if index == CPU else machine.describe().cards[index].name
    used, cached, _ = _native.pool_memory(index)
    holders = [Holder(POOL, used, cached)]
    spilled, asleep = (
        (0, False) if index == CPU else (_native.spilled_memory(index), _native.is_asleep(index))
    )
    free, problem, others = None, None, list[nvml.Process]()
    if index != CPU and index not in _native.active_gpus():
        problem = f"This process has no context on {device}."
    elif index != CPU and _native.is_away():
        holders += [Holder(*library) for library in counted.by_library(index, pooled=False).most_common()]
        asleep, problem = (
            True,
            f"This process has left {device}. All of this is on the host until its next call.",
        )
    elif index != CPU and (fault := _native.context_fault(index)):
        problem = f"The context on {device} has faulted ({fault}), and only a new process can use it again."
    else:
        try:
            holders = _known_holders(index, used, cached)
            free, total = _native.device_memory(index)
        except (OakumError, RuntimeError) as error:  # A report often goes inside another error's message.
            problem = f"The memory of {device} could not be read: {error}"
        else:
            known = sum(holder.live + (holder.cached or 0) for holder in holders)
            known = max(0, known - (used + cached if asleep else spilled))
            rest, others = _unknown_holders(index, known, max(0, total - free - known))
            holders += rest
    limit = _native.pool_limit(index, total)
    claimed = counted.by_library(index).total() if counted.binds_libraries() else 0
    return Holdings(
        str(device),
        name,
        total,
        free,
        limit,
        tuple(holders),
        tuple(others),
        problem,
        spilled,
        asleep,
        claimed,
    )


def _known_holders(index: int, used: int, cached: int) -> list[Holder]:
    holders, libraries = [], counted.by_library(index)
    used = max(0, used - counted.adopted(index))  # It goes under the library that has it.
    with caches.visiting(index) as started:
        for framework in started:
            usage, idle = framework.usage(index), framework.idle_bytes(index)
            # What it keeps for reuse is live to the allocator that it came from, and is counted once.
            from_pool = min(idle, used) if framework.uses_pool() else 0
            own = min(idle - from_pool, usage.live)
            used -= from_pool
            live = max(usage.live, libraries.pop(framework.name, 0) - usage.cached)
            holder = Holder(framework.name, live - own, usage.cached + own + from_pool)
            if holder.live or holder.cached:
                holders.append(holder)
    return [Holder(POOL, used, cached), *holders, *(Holder(*library) for library in libraries.most_common())]


def _unknown_holders(index: int, known: int, unknown: int) -> tuple[list[Holder], list[nvml.Process]]:
    """Splits the ``unknown`` bytes between this process and the others, where it can."""
    others = []
    if index == CPU:
        with open("/proc/self/statm") as sizes:
            own = int(sizes.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    else:
        others = nvml.processes(machine.describe().cards[index].uuid)
        found = nvml.find_self(others, os.getpid(), known)
        if found is None:
            return [Holder(UNKNOWN, unknown)], []
        others.remove(found)
        own = found.size
    rest = min(max(0, own - known), unknown)
    others.sort(key=lambda process: process.size, reverse=True)
    return [Holder(REST, rest), Holder(OTHERS, unknown - rest)], others
