"""A worker's board: integers that it shares with the supervisor, and that survive its death.

Each request that the worker has been sent has a *ticket*, which names a row. The supervisor writes the ticket
there. The worker starts the request by changing that to its negative, and the supervisor recalls it by
changing it to 0. Both changes are atomic, so a request that has been recalled never runs, and the supervisor
can recall one from a worker that is busy, stuck or dead.
"""

import math
import os
import signal

from oakum._native import HostMapping, address_of, compare_exchange
from oakum.core import memfd
from oakum.service.protocol import MOST_AT_ONCE
from oakum.service.transport.channel import File

# Written by the worker.
PID = 0
PHASE = 1  # See stderr.py.

# Written by the supervisor. The last four are a `Notice`.
UNWANTED = 2  # It was given up before it had been forked.
ALLOWANCE = 3
MUST_WAIT = 4
UNSETTLED = 5
HAS_STANDBY = 6

#: A ticket's row is its remainder by this. Rows of a batch that has ended are freed after the next is sent.
ROWS = 4 * MOST_AT_ONCE

# A row's cells. Times are nanoseconds of the monotonic clock, which all processes share, or 0.
_TICKET, _DEADLINE, _PAUSED, _CANCELLED = 7, 8, 9, 10
_WIDTH = 4

#: On this signal a worker writes its threads' stacks from that offset on.
STACK_SIGNAL = signal.SIGRTMAX - 1
STACKS_AT = 8 * (_TICKET + _WIDTH * ROWS)
_SIZE = STACKS_AT + (256 << 10)


def create() -> File:
    file = File(memfd.create("oakum-board"))
    os.ftruncate(file.fd, _SIZE)
    return file


def view(file: File) -> memoryview:
    """Dropping the view unmaps the board."""
    return memoryview(HostMapping(file.fd, 0, _SIZE, True)).cast("q")


class Tickets:
    def __init__(self, cells: memoryview) -> None:
        self._cells, self._first = cells, address_of(cells) + 8 * _TICKET

    # For the supervisor

    def issue(self, ticket: int) -> None:
        cells, row = self._cells, ticket % ROWS * _WIDTH
        cells[row + _DEADLINE] = cells[row + _PAUSED] = 0
        cells[row + _TICKET] = ticket

    def recall(self, ticket: int) -> bool:
        """False if the worker has started it."""
        compare_exchange(self._first + ticket % ROWS * _WIDTH * 8, ticket, 0)
        return not self._cells[ticket % ROWS * _WIDTH + _TICKET]

    def cancel(self, ticket: int) -> None:
        self._cells[ticket % ROWS * _WIDTH + _CANCELLED] = ticket

    def times(self, ticket: int) -> tuple[float, float] | None:
        """If it has started: its deadline, and since when it has been waiting for its stream's reader."""
        cells, row = self._cells, ticket % ROWS * _WIDTH
        if cells[row + _TICKET] != -ticket:
            return None
        return cells[row + _DEADLINE] / 1e9 or math.inf, cells[row + _PAUSED] / 1e9 or math.inf

    # For the worker. The row of a request that it has not started may be another's at any moment.

    def is_cancelled(self, ticket: int) -> bool:
        return self._cells[ticket % ROWS * _WIDTH + _CANCELLED] == ticket

    def is_recalled(self, ticket: int) -> bool:
        return self._cells[ticket % ROWS * _WIDTH + _TICKET] != ticket

    def start(self, ticket: int) -> bool:
        """False if it has been recalled. It must come before the arguments are read."""
        return compare_exchange(self._first + ticket % ROWS * _WIDTH * 8, ticket, -ticket)

    def put_back(self, ticket: int) -> None:
        self.set_deadline(ticket, 0)
        compare_exchange(self._first + ticket % ROWS * _WIDTH * 8, -ticket, ticket)

    def set_deadline(self, ticket: int, nanoseconds: int) -> None:
        self._cells[ticket % ROWS * _WIDTH + _DEADLINE] = nanoseconds

    def set_paused(self, ticket: int, nanoseconds: int) -> None:
        self._cells[ticket % ROWS * _WIDTH + _PAUSED] = nanoseconds
