"""Reads trace files with nothing of Oakum's, as a viewer would."""

import json
from pathlib import Path

MIB = 1 << 20
POOL = "Oakum's pool"


def records(path, category=None, *, whole=True):
    """A file that is not ``whole`` must lack only its closing bracket."""
    found = json.loads(Path(path).read_text() + ("" if whole else "]"))
    return [record for record in found if category in (None, record.get("cat"))]


def counters(path, category="memory", device="cuda:0", **options):
    """Each reading of the device, without its zeroes."""
    named = [record for record in records(path, category, **options) if record["name"].startswith(device)]
    return [{name: size for name, size in record["args"].items() if size} for record in named]


def endings(path, **options):
    """Each call's or request's name, outcome and device."""
    return [
        (record["name"], record["args"]["outcome"], record["args"]["device"])
        for record in records(path, **options)
        if record["ph"] in ("E", "b")
    ]


def shows(path, held, device="cuda:0"):
    """Whether the latest reading of a file that is still being written is this."""
    try:
        return counters(path, device=device, whole=False)[-1:] == [held]
    except ValueError:  # It was read in the middle of a write.
        return False
