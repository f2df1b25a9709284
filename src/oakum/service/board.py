"""A worker's board: a few integers that it shares with the supervisor, and that survive its death.

The worker writes TICKET and then reads DISMISSED. The supervisor writes DISMISSED and then reads TICKET. So
after a dismissal, a request that the supervisor does not see on the board will never start.
"""

import mmap
import os

from oakum.core import memfd

# Written by the worker. Times are nanoseconds of the monotonic clock, which all processes share.
PID = 0
CALLER = 1
TICKET = 2  # The request that has started, or 0.
DEADLINE = 3  # 0 for none.
FINISHED = 4  # When the last request ended.
STREAMING = 5
TIMEOUT = 6
PONG = 7  # The number of the last ping.

# Written by the supervisor.
DISMISSED = 8
ALLOWANCE = 9  # This worker's part of the limit in bytes, or 0 for all that the shared weights leave.
HAUNTED = 10  # A worker that is on its way out may still hold memory on the device.
PHASE = 12  # The worker's: see stderr.py.
UNSETTLED = 11  # That, or another worker is loading: the device's free memory says nothing about this one.


def create() -> int:
    descriptor = memfd.create("oakum-board")
    os.ftruncate(descriptor, mmap.PAGESIZE)
    return descriptor


def view(descriptor: int) -> memoryview:
    """Dropping the view unmaps the board."""
    return memoryview(mmap.mmap(descriptor, mmap.PAGESIZE)).cast("q")
