"""The record of a run, as text."""

import textwrap
from collections import Counter, defaultdict

from benchmarks.soak.gauges import IN_BYTES
from benchmarks.soak.machine import MIB


def checkpoint(reading, audit):
    values = ", ".join(
        f"{name} {_amount(name, value)}" for name, value in reading.items() if name != "seconds"
    )
    return f"{reading['seconds']:6.0f} s: {audit.requests.total()} requests, {values}"


def render(record):
    requests, faults = Counter(), defaultdict(dict)
    for name, count in record["requests"].items():
        requests[name.partition(".")[0]] += count
    for name, count in record["faults"].items():
        part, _, kind = name.partition(".")
        faults[part][kind] = count
    lines = [
        f"Seed {record['seed']}, {record['seconds']:g} s, {len(record['checkpoints'])} checkpoints, "
        f"on {', '.join(record['gpus'])}",
        _counts(f"{requests.total()} requests", requests),
        *(_counts(f"Faults, {part}", kinds) for part, kinds in faults.items()),
        _counts("Errors of bystanders", record["excused"]),
        _counts("Events", record["events"]),
        "",
        f"{'After warm-up':<16}{'first':>12}{'last':>12}{'peak':>12}{'tolerance':>12}",
    ]
    for name, gauge in record["gauges"].items():
        cells = "".join(f"{_amount(name, gauge[key]):>12}" for key in ("first", "last", "peak", "tolerance"))
        lines.append(f"{name:<16}{cells}  {'flat' if gauge['flat'] else 'GREW'}")
    verdict = "PASSED: nothing was lost, duplicated or wrong, and every gauge is flat."
    lines += ["", *record["details"], verdict if record["passed"] else _counts("FAILED", record["problems"])]
    return "\n".join(lines)


def _counts(title, counts):
    text = ", ".join(f"{name}={count}" for name, count in counts.items()) or "none"
    return textwrap.fill(f"{title}: {text}", 110, subsequent_indent="    ")


def _amount(name, value):
    return f"{value / MIB:.1f} MiB" if name in IN_BYTES else str(value)
