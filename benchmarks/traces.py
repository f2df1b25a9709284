"""Reads allocation traces."""

import csv
import gzip
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.lanes import make_steps

BUNDLED = sorted((Path(__file__).parent / "traces").glob("*.csv.gz"))


@dataclass(frozen=True)
class Trace:
    name: str
    steps: np.ndarray
    slots: int
    peak: int  # Live bytes as requested, before any rounding.


def name_of(path: Path) -> str:
    return path.name.removesuffix(".gz").removesuffix(".csv")


def load(path: Path) -> Trace:
    """Raises ``ValueError``, naming the line, if the file is no trace."""
    live: dict[str, tuple[int, int]] = {}
    spare: list[int] = []
    slots, sizes = [], []
    used = peak = 0
    with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
        rows = csv.reader(file)
        if [cell.strip().lower() for cell in next(rows, [])] != ["op", "id", "bytes"]:
            raise ValueError(f"{path} must start with the line op,id,bytes")
        for row in filter(None, rows):
            match [cell.strip().lower() for cell in row]:
                case ["alloc", key, text] if key not in live and text.isdecimal() and int(text) < 1 << 63:
                    size = max(int(text), 1)  # A step of 0 bytes would mean a free.
                    slot = spare.pop() if spare else len(live)
                    live[key] = slot, size
                    used += size
                    peak = max(peak, used)
                case ["free", key, _] if key in live:
                    slot, freed = live.pop(key)
                    spare.append(slot)
                    used -= freed
                    size = 0
                case _:
                    raise ValueError(
                        f"{path}, line {rows.line_num}: expected alloc with a new id and a whole number of "
                        f"bytes, or free with a live id, not {','.join(row)!r}"
                    )
            slots.append(slot)
            sizes.append(size)
    if not peak:
        raise ValueError(f"{path} allocates nothing")
    return Trace(name_of(path), make_steps(slots, sizes), max(slots) + 1, peak)
