"""``report()``: who holds the memory, as a table, as HTML or as plain data."""

import dataclasses
import html
from typing import Any

from oakum import _native
from oakum._native import CPU
from oakum.core.sizes import format_size
from oakum.devices.device import Device, device_at, usable
from oakum.devices.holdings import OTHERS, Holder, Holdings, survey

_COLUMNS = ("Held by", "Live", "Cached", "Share")
_PIDS_SHOWN = 3

Row = tuple[str, str, str, str]


@dataclasses.dataclass(frozen=True, slots=True, repr=False)
class Report:
    """Who held the memory when ``report()`` was called. It prints as a table, also in a notebook."""

    _devices: tuple[Holdings, ...]

    def as_dict(self) -> dict[str, dict[str, Any]]:
        """The same by device name, in bytes, fit for JSON."""
        return {
            holdings.device: {
                "name": holdings.name,
                "total": holdings.total,
                "free": holdings.free,
                "limit": holdings.limit,
                "spilled": holdings.spilled,
                "asleep": holdings.asleep,
                "holders": {
                    holder.name: {"live": holder.live, "cached": holder.cached} for holder in holdings.holders
                },
                "processes": [process._asdict() for process in holdings.processes],
                "note": _note(holdings),
            }
            for holdings in self._devices
        }

    def __repr__(self) -> str:
        return "\n\n".join("\n".join(filter(None, [_text(part), _note(part)])) for part in self._devices)

    def _repr_html_(self) -> str:
        return "".join(map(_html, self._devices))


def report(*devices: object) -> Report:
    """Who holds what on the given devices, or on each one in use::

        print(oakum.report())

    It shows the pool, each framework's live and cached bytes, every other library that has been counted, the
    rest of this process (mostly its context) and other processes. Where a device is nearly full it says why.
    It makes no context.
    """
    return Report(tuple(map(survey, [usable(spec) for spec in devices] or _in_use())))


def explain(device: Device, needed: int | None = None) -> str:
    """Why memory ran out on the device, and then its table."""
    holdings = survey(device)
    refusal = _native.recent_refusal()
    why = " ".join(filter(None, [holdings.why(needed), refusal and refusal[1]]))
    return f"{why}\n\n{_text(holdings)}"


def _in_use() -> list[Device]:
    ordinals = _native.active_gpus()
    if not ordinals or any(_native.pool_memory(CPU)[:2]):
        ordinals.append(CPU)
    return [device_at(ordinal) for ordinal in ordinals]


def _title(holdings: Holdings) -> str:
    limit = "" if holdings.limit is None else f", limit {format_size(holdings.limit)}"
    spilled = f", {format_size(holdings.spilled)} spilled to the host" if holdings.spilled else ""
    asleep = ", asleep" if holdings.asleep else ""
    return f"{holdings.device} ({holdings.name}): {format_size(holdings.total)}{limit}{spilled}{asleep}"


def _note(holdings: Holdings) -> str | None:
    return holdings.why() if holdings.is_tight else holdings.problem


def _rows(holdings: Holdings) -> list[Row]:
    def row(holder: Holder) -> Row:
        name = holder.name
        if name == OTHERS and holdings.processes:
            pids = [str(process.pid) for process in holdings.processes]
            more = f" and {len(pids) - _PIDS_SHOWN} more" if len(pids) > _PIDS_SHOWN else ""
            name += f" (pid {', '.join(pids[:_PIDS_SHOWN])}{more})"
        cached = "" if holder.cached is None else format_size(holder.cached)
        return (
            name,
            format_size(holder.live),
            cached,
            f"{(holder.live + (holder.cached or 0)) / holdings.total:.0%}",
        )

    free = [] if holdings.free is None else [Holder("Free", holdings.free)]
    return [row(holder) for holder in (*holdings.holders, *free)]


def _text(holdings: Holdings) -> str:
    rows = [_COLUMNS, *_rows(holdings)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = (
        "  ".join(["", name.ljust(widths[0]), *map(str.rjust, sizes, widths[1:])]) for name, *sizes in rows
    )
    return "\n".join([_title(holdings), *lines])


def _html(holdings: Holdings) -> str:
    def line(tag: str, row: Row) -> str:
        sides = ("left", "right", "right", "right")
        cells = (
            f'<{tag} style="text-align: {side}">{html.escape(text)}</{tag}>'
            for side, text in zip(sides, row, strict=True)
        )
        return f"<tr>{''.join(cells)}</tr>"

    note = _note(holdings)
    return (
        f"<table><caption>{html.escape(_title(holdings))}</caption><thead>{line('th', _COLUMNS)}</thead>"
        f"<tbody>{''.join(line('td', row) for row in _rows(holdings))}</tbody></table>"
        + (f"<p>{html.escape(note)}</p>" if note else "")
    )
