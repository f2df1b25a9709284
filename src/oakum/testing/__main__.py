"""``python -m oakum.testing --gpus 2 --memory 256MiB -- COMMAND``."""

import argparse
import os
import signal
import sys

from oakum.core.errors import Unavailable
from oakum.testing.launch import DRIVERS, simulated_environment


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m oakum.testing",
        usage="%(prog)s [--gpus N] [--memory SIZE] [--driver KIND] -- COMMAND...",
        description="Runs a command, and its children, on a simulated NVIDIA driver.",
    )
    parser.add_argument("--gpus", type=int, default=1, metavar="N", help="how many GPUs (default: 1)")
    parser.add_argument("--memory", default="256MiB", metavar="SIZE", help="of each GPU (default: 256MiB)")
    parser.add_argument(
        "--driver",
        action="append",
        default=[],
        metavar="KIND",
        help="; ".join(f"{name} ({meaning})" for name, meaning in DRIVERS.items()),
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the program and its arguments")
    options = parser.parse_args()
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        parser.error("name a command to run, such as: -- python app.py")

    try:
        with simulated_environment(options.gpus, options.memory, options.driver) as variables:
            # The real machine's choice of GPUs says nothing about the simulated ones.
            os.environ.pop("CUDA_VISIBLE_DEVICES", None)
            for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
                signal.signal(ignored_by_python, signal.SIG_DFL)
            os.execvpe(command[0], command, os.environ | variables)
    except (ValueError, Unavailable) as error:
        parser.error(str(error))
    except OSError as error:
        print(f"{parser.prog}: cannot run {command[0]!r}: {error.strerror}.", file=sys.stderr)
        sys.exit(127 if isinstance(error, FileNotFoundError) else 126)


if __name__ == "__main__":
    main()
