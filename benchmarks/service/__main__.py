"""Measures oakum.Service beside its peers, and says whether each target holds."""

import argparse
import importlib
import json
import logging
import os
import platform
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import oakum
from benchmarks.service import targets
from oakum.devices.machine import describe

# Each job runs in a process of its own, and yields figures.
CPU_ROWS = {
    "calls": ["calls.service", "calls.process_pool", "calls.loky", "calls.ray_actor"],
    "growth": ["calls.growth_of_service", "calls.growth_of_process_pool"],
    "scaling": ["scaling.clients", "scaling.queued"],
    "overhead": ["batching.stand_in", "batching.photos_stand_in"],
    "urgency_overhead": ["urgency.stand_in"],
    "http_overhead": ["http.stand_in"],
}
GPU_ROWS = {
    "standby": ["gpu.new_process", "gpu.standby"],
    "restart": ["gpu.new_process", "gpu.no_standby"],
    "idle": ["gpu.new_process", "gpu.idle"],
    "leaving": ["leaving.program", "leaving.service"],
    "neighbours": ["neighbours.services"],
    "throughput": ["gpu.throughput"],
    "batching": ["batching.encoder", "batching.photos"],
    "urgency": ["urgency.encoder"],
    "http": ["http.encoder"],
    "large": ["gpu.large_model"],
}
ROWS = CPU_ROWS | GPU_ROWS


def work(job, path):
    logging.getLogger("oakum").setLevel(logging.ERROR)  # The faults are on purpose.
    module, function = job.split(".")
    with open(path, "a", buffering=1) as file:
        for figures in getattr(importlib.import_module(f"benchmarks.service.{module}"), function)():
            print(json.dumps(figures), file=file)


def run(job, timeout):
    """The figures that the job yielded, and why it ended early, if it did."""
    with tempfile.NamedTemporaryFile("r") as figures, tempfile.TemporaryFile("w+", errors="replace") as log:
        command = [sys.executable, "-m", "benchmarks.service", "--job", job, figures.name]
        try:
            code = subprocess.run(command, stdout=log, stderr=log, timeout=timeout).returncode
            failure = f"it ended with status {code}" if code else None
        except subprocess.TimeoutExpired:
            failure = f"it ran past {timeout:g} s"
        log.seek(0)
        found = {name: value for line in figures for name, value in json.loads(line).items()}
        return found, failure and f"{failure}\n{log.read()[-4000:]}"


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.service", description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(ROWS)}; or cpu, or gpu. By default all")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every sample there")
    parser.add_argument("--timeout", type=float, default=300, metavar="SECONDS", help="for each process")
    parser.add_argument("--job", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        return work(*options.job)

    groups = {"cpu": CPU_ROWS, "gpu": GPU_ROWS} | {row: [row] for row in ROWS}
    asked = [name.strip().lower() for name in options.rows]
    if unknown := [name for name in asked if name not in groups]:
        parser.error(f"there is no row {unknown[0]!r}. Choose from {', '.join(groups)}.")
    rows = [row for name in asked or ["cpu", "gpu"] for row in groups[name]]
    if not oakum.gpus() and set(rows) & set(GPU_ROWS):
        if asked:
            parser.error(f"there is no GPU, which these rows need: {', '.join(GPU_ROWS)}.")
        print("There is no GPU, so its rows are left out.", file=sys.stderr)
        rows = list(CPU_ROWS)

    machine = {
        "gpu": next((card.name for card in describe().cards), None),
        "cores": len(os.sched_getaffinity(0)),
        "python": platform.python_version(),
    }
    figures, failures = {}, {}
    for job in dict.fromkeys(job for row in rows for job in ROWS[row]):
        start = time.monotonic()
        found, failure = run(job, options.timeout)
        figures |= found
        print(
            f"{job} ({time.monotonic() - start:.0f} s)", *targets.list_figures(found), sep="\n  ", flush=True
        )
        if failure:
            failures[job] = failure
            print(f"  FAILED: {failure}", flush=True)
        if options.json:
            record = {"machine": machine, "figures": figures, "failures": failures}
            options.json.write_text(json.dumps(record, indent=1) + "\n")
    print(f"\n{machine['gpu'] or 'No GPU'}, {machine['cores']} cores, Python {machine['python']}\n")
    print(targets.table(rows, figures))
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
