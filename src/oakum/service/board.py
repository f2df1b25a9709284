"""A worker's board: a few integers that it shares with the supervisor, and that survive its death."""

import mmap
import os

from oakum._native import HostMapping
from oakum.core import memfd
from oakum.service.transport.channel import File

# Written by the worker. Times are nanoseconds of the monotonic clock, which all processes share, or 0.
PID = 0
STARTED = 1  # The serial of the request that it last began, written before it unpickles anything.
DEADLINE = 2
PAUSED = 3  # Since when its stream has been waiting for the reader.
PHASE = 4  # See stderr.py.

# Written by the supervisor. The last four are a `Notice`.
UNWANTED = 5  # It was given up before it had been forked.
ALLOWANCE = 6
MUST_WAIT = 7
UNSETTLED = 8
HAS_STANDBY = 9


def create() -> File:
    file = File(memfd.create("oakum-board"))
    os.ftruncate(file.fd, mmap.PAGESIZE)
    return file


def view(file: File) -> memoryview:
    """Dropping the view unmaps the board."""
    return memoryview(HostMapping(file.fd, 0, mmap.PAGESIZE, True)).cast("q")
