"""Reads a trace file, whole or cut short, into what a picture needs. It keeps a bounded number of points."""

import json
import math
import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from oakum.core.spans import OK
from oakum.timeline.scribe import BOUNDS, CALL, EVENT, MEMORY, REQUEST

# Several to each pixel of a picture.
COLUMNS = 4000

_LONGEST_LINE = 1 << 20
_FAULTS = {
    "ContextLost": "context lost",
    "WorkerDied": "worker died",
    "DeadlineExceeded": "deadline exceeded",
    "OutOfMemory": "out of memory",
    "TooLarge": "out of memory",
    "context_lost": "context lost",
    "worker_died": "worker died",
    "supervisor_died": "worker died",
    "deadline_exceeded": "deadline exceeded",
    "unresponsive": "deadline exceeded",
    "out_of_memory": "out of memory",
    "load_failed": "load failed",
}

Sample = tuple[float, dict[str, int]]


@dataclass(slots=True)
class Timeline:
    """Times are seconds from the start. Samples are by device, and each holds until the next."""

    seconds: float = 0.0
    is_whole: bool = False
    memory: dict[str, list[Sample]] = field(default_factory=dict)
    bounds: dict[str, list[Sample]] = field(default_factory=dict)
    faults: set[tuple[float, str, str | None]] = field(default_factory=set)
    """When, what, and on which device."""
    calls: dict[str, set[tuple[float, float, bool]]] = field(default_factory=dict)
    """For each function or service: the start and end of its calls, and whether they failed."""


def read_timeline(path: str | os.PathLike[str]) -> Timeline:
    """Raises ``OSError``, or ``ValueError`` if Oakum did not record the file."""
    start = end = None
    for record in _records(path):
        start = record["ts"] if start is None else start
        end = max(end or start, record["ts"])
    if start is None or end is None:
        raise ValueError(_not_a_timeline(path))
    builder = _Builder(start, end)
    for record in _records(path):
        try:
            builder.add(record)
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
            raise ValueError(f"{os.fspath(path)!r} has a damaged record: {record!r:.200}") from None
    return builder.finish()


def _records(path: str | os.PathLike[str]) -> Iterator[dict[str, Any]]:
    """Those that have a time. A line that a crash or a full disk has torn is passed over."""
    with open(path, "rb") as file:
        if not file.seekable():
            raise ValueError(f"{os.fspath(path)!r} is a pipe, and is read twice. Save it to a file first.")
        if file.readline(8).strip() != b"[":
            raise ValueError(_not_a_timeline(path))
        is_first = True
        while line := file.readline(_LONGEST_LINE):
            try:
                record = json.loads(line.rstrip().rstrip(b","))
            except (ValueError, RecursionError):
                record = None
            if is_first and not (isinstance(record, dict) and record.get("cat") == "oakum"):
                raise ValueError(_not_a_timeline(path))
            is_first = False
            if isinstance(record, dict) and type(record.get("ts")) is int and 0 <= record["ts"] < 1 << 63:
                yield record


def _not_a_timeline(path: str | os.PathLike[str]) -> str:
    return (
        f"{os.fspath(path)!r} is not a timeline as oakum.record(path) or --record writes it, with one record "
        "on each line. If it has been compressed or reformatted, use the original."
    )


class _Builder:
    """Divides time into columns, and keeps little for each: however long the file, peaks and faults stay."""

    def __init__(self, start: int, end: int) -> None:
        self._start, self._width = start, max(1, end - start) / COLUMNS
        self._timeline = Timeline(seconds=max(1, end - start) / 1e6)
        self._samples = defaultdict[tuple[str, str], dict[int, list[Sample]]](dict)
        self._stacks = defaultdict[tuple[int, int], list[tuple[str, int]]](list)
        self._requests: dict[str, dict[str, Any]] = {}
        self._busy = defaultdict[tuple[str, bool], dict[int, int]](dict)
        self._end = end

    def add(self, record: dict[str, Any]) -> None:
        category, phase, when = record.get("cat"), record["ph"], record["ts"]
        if category in (MEMORY, BOUNDS):
            self._add_sample(category, record["name"].partition(" ")[0], when, record["args"])
        elif category == EVENT:
            self._add_fault(when, record["args"]["reason"], record["args"]["device"])
        elif (category, phase) == (CALL, "B"):
            self._stacks[record["pid"], record["tid"]].append((record["name"], when))
        elif (category, phase) == (CALL, "E") and (
            stack := self._stacks.pop((record["pid"], record["tid"]), [])
        ):
            self._add_call(*stack.pop(), when, record["args"])
            if stack:
                self._stacks[record["pid"], record["tid"]] = stack
        elif (category, phase) == (REQUEST, "b"):
            self._requests[record["id"]] = record
        elif (category, phase) == (REQUEST, "e") and (first := self._requests.pop(record["id"], None)):
            self._add_call(first["name"], first["ts"], when, first["args"])
        elif (category, record["name"]) == ("oakum", "recording ended"):
            self._timeline.is_whole = True

    def finish(self) -> Timeline:
        timeline, second = self._timeline, self._width / 1e6
        for stack in self._stacks.values():
            for name, began in stack:  # Its process died, or the recording ended first.
                self._add_call(name, began, self._end, {"outcome": "unfinished", "device": None})
        for (category, device), columns in self._samples.items():
            samples = [sample for column in sorted(columns) for sample in columns[column]]
            (timeline.memory if category == MEMORY else timeline.bounds)[device] = samples
        for (name, failed), ends in self._busy.items():
            spans = {(first * second, last * second, failed) for first, last in ends.items()}
            timeline.calls.setdefault(name, set()).update(spans)
        return timeline

    def _column(self, when: int) -> int:
        return max(0, math.floor((when - self._start) / self._width))

    def _add_sample(self, category: str, device: str, when: int, values: dict[str, int]) -> None:
        sample = max(0, when - self._start) / 1e6, {name: max(0, int(size)) for name, size in values.items()}
        kept = self._samples[category, device].setdefault(self._column(when), [])
        highest = max([sample, *kept], key=lambda each: sum(each[1].values()))
        kept[:] = [sample] if highest is sample else [highest, sample]

    def _add_call(self, name: str, began: int, ended: int, details: dict[str, Any]) -> None:
        ends, first = self._busy[str(name), details["outcome"] != OK], self._column(began)
        ends[first] = max(ends.get(first, 0), self._column(ended))
        self._add_fault(ended, details["outcome"], details["device"])

    def _add_fault(self, when: int, cause: str, device: str | None) -> None:
        if fault := _FAULTS.get(cause):
            self._timeline.faults.add((self._column(when) * self._width / 1e6, fault, device))
