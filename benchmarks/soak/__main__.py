"""Drives guards, services, handles and the pool under every kind of fault, and checks each answer."""

import argparse
import json
import logging
import sys

import oakum
from benchmarks.soak import summary
from benchmarks.soak.machine import MIB
from benchmarks.soak.rounds import PARTS, Soak
from oakum.cli.flags import read_seconds
from oakum.devices.device import total_memory

_SMALLEST_CARD = 256 * MIB


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--duration", type=_time, default="1m", metavar="TIME", help="such as 45s or 20m: 1m")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="for each thread's choices: 0")
    parser.add_argument("--only", type=_parts, default=list(PARTS), metavar="LIST", help=", ".join(PARTS))
    parser.add_argument(
        "--patience", type=_time, default="60s", metavar="TIME", help="until a request counts as lost: 60s"
    )
    parser.add_argument("--output", type=argparse.FileType("w"), metavar="FILE", help="the record, as JSON")
    parser.add_argument("--verbose", action="store_true", help="print each checkpoint")
    options = parser.parse_args()
    if min(map(total_memory, oakum.gpus()), default=0) < _SMALLEST_CARD:
        parser.error(
            "it needs a GPU of 256 MiB or more. To simulate two, put this first: "
            "python -m oakum.testing --gpus 2 --memory 256MiB --"
        )

    def progress(reading, audit):
        if options.verbose:
            print(summary.checkpoint(reading, audit), flush=True)

    logging.getLogger("oakum").setLevel(logging.ERROR)  # The faults are on purpose.
    record = Soak(options.only, options.duration, options.seed, options.patience, progress).run()
    print(summary.render(record))
    if options.output:
        with options.output as file:
            json.dump(record, file, indent=1)
    return 0 if record["passed"] else 1


def _time(text):
    try:
        seconds = read_seconds("it", text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    if not seconds:
        raise argparse.ArgumentTypeError(f"it must be a time above 0, such as 45s or 20m, not {text!r}.")
    return seconds


def _parts(text):
    names = set(text.lower().replace(",", " ").split())
    if not names or names - PARTS.keys():
        raise argparse.ArgumentTypeError(f"choose among {', '.join(PARTS)}, not {text!r}.")
    return [name for name in PARTS if name in names]


if __name__ == "__main__":
    sys.exit(main())
