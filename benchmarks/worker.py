"""Runs one job in a process of its own, so that a crash or a hang costs that job alone."""

import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from dataclasses import asdict

from benchmarks.allocators import ALLOCATORS
from benchmarks.catalog import BENCHMARKS
from benchmarks.records import Job, Measurement, Row

_LOG_LINES = 6


def run_job(job: Job, timeout: float) -> Measurement:
    environment = os.environ | ALLOCATORS[job.allocators[0]].environment
    start, error = time.monotonic(), ""
    with tempfile.NamedTemporaryFile("r") as answers, tempfile.TemporaryFile("w+", errors="replace") as log:
        command = [sys.executable, "-m", "benchmarks.worker", answers.name]
        try:
            status = subprocess.run(
                command, input=pickle.dumps(job), stdout=log, stderr=log, env=environment, timeout=timeout
            ).returncode
            if status:
                error = f"killed by {signal.Signals(-status).name}" if status < 0 else f"exit status {status}"
        except subprocess.TimeoutExpired:
            error = f"stopped after {timeout:g} s"
        if error:
            log.seek(0)
            error = "\n".join([error, *(line[:300] for line in log.read().splitlines()[-_LOG_LINES:])])
        rows = [Row(**json.loads(line)) for line in answers if line.endswith("\n")]
    return Measurement(job.benchmark, list(job.allocators), rows, time.monotonic() - start, error)


def main() -> int:
    job = pickle.load(sys.stdin.buffer)
    try:
        with open(sys.argv[1], "w") as answers:
            for row in BENCHMARKS[job.benchmark].measure(job):
                print(json.dumps(asdict(row)), file=answers, flush=True)
    except Exception:
        traceback.print_exc()
        return 1
    return 0


if __name__ == "__main__":
    # Some peers take minutes to free a million blocks in their destructors.
    os._exit(main())
