"""Runs one job in a process of its own, so that a crash or a hang costs that job alone."""

import json
import os
import sys
import traceback
from dataclasses import asdict

from benchmarks.catalog import BENCHMARKS
from benchmarks.records import Job


def main() -> int:
    job = Job(**json.loads(sys.argv[1]))
    try:
        with open(job.output, "w") as output:
            for row in BENCHMARKS[job.benchmark].measure(job):
                print(json.dumps(asdict(row)), file=output, flush=True)
    except Exception:
        traceback.print_exc()
        return 1
    return 0


if __name__ == "__main__":
    # Some peers take minutes to free a million blocks in their destructors.
    os._exit(main())
