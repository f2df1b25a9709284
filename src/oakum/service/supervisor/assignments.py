"""The requests that each worker has been sent: their tickets, and their rows on the status page."""

import itertools

from oakum.service import board, protocol, status
from oakum.service.scheduling.state import Request, Worker
from oakum.service.supervisor.loop import WatchedChannel
from oakum.service.transport.channel import MOST_DESCRIPTORS, File


class PageRows:
    """The lowest are used first, since readers look at all that have ever been used."""

    def __init__(self, page: status.Page) -> None:
        self._page, self._free, self._used = page, list[int](), 0

    def take(self, request: Request) -> int:
        if self._free:
            row = self._free.pop()
        else:
            row, self._used = self._used, self._used + 1
            self._page.cells[status.RUNNING_ROWS] = self._used
        self._page.set_running(row, request.client.peer.number, request.id, request.sent_at, request.arrived)
        return row

    def free(self, row: int) -> None:
        self._page.clear_running(row)
        self._free.append(row)


class Assignments:
    def __init__(self, worker: Worker, cells: memoryview, channel: WatchedChannel, rows: PageRows) -> None:
        self.by_ticket: dict[int, Request] = {}
        self._worker, self._tickets, self._channel, self._rows = worker, board.Tickets(cells), channel, rows
        self._places: dict[Request, tuple[int, int]] = {}
        """The ticket and the page's row of each."""
        self._unused = itertools.count(1)
        self._free: list[int] = []

    def find(self, ticket: int) -> Request | None:
        """None if the scheduler has taken it from the worker."""
        request = self.by_ticket.get(ticket)
        return request if request is not None and request.worker is self._worker else None

    def send(self, requests: list[Request]) -> None:
        runs: list[protocol.Run] = []
        arenas: dict[int, File] = {}
        for request in requests:
            # It may have been taken back since the scheduler said to send it, and even been given again.
            if request.worker is not self._worker or request in self._places:
                continue
            parcel, arena = request.payload
            if arena is not None:
                if len(arenas) == MOST_DESCRIPTORS:
                    self._channel.tell(protocol.Runs(runs), list(arenas.values()))
                    runs, arenas = [], {}
                arenas[parcel.arena] = arena
            # A ticket is never used twice, so the worker cannot take an old message for a new request.
            ticket = self._free.pop() + board.ROWS if self._free else next(self._unused)
            self.by_ticket[ticket], self._places[request] = request, (ticket, self._rows.take(request))
            self._tickets.issue(ticket)
            assert request.timeout is not None
            runs.append(
                protocol.Run(
                    ticket,
                    request.method,
                    request.timeout,
                    request.is_stream,
                    request.arrived,
                    parcel,
                    request.serial,
                    request.extras,
                )
            )
        self._channel.tell(protocol.Runs(runs), list(arenas.values()))

    def give_credit(self, request: Request, count: int) -> None:
        if place := self._places.get(request):
            if not count:
                self._tickets.cancel(place[0])
            self._channel.tell(protocol.Credit(place[0], count))

    def recall(self, requests: list[Request]) -> set[Request]:
        """Returns those that the worker has started. It will never start the others."""
        started = set()
        for request in requests:
            if (place := self._places.get(request)) is None:
                continue
            if self._tickets.recall(place[0]):
                self.free(request)
            else:
                started.add(request)
                if not request.is_heard:
                    self._tickets.cancel(place[0])
        return started

    def progress(self) -> dict[Request, tuple[float, float]]:
        times = ((request, self._tickets.times(ticket)) for ticket, request in self.by_ticket.items())
        return {request: found for request, found in times if found}

    def free(self, request: Request) -> None:
        """Only once its client has been answered, since a client takes a request with no row as not run."""
        if place := self._places.pop(request, None):
            del self.by_ticket[place[0]]
            self._free.append(place[0])
            self._rows.free(place[1])

    def free_the_lost(self) -> None:
        for request in [each for each in self._places if each.worker is not self._worker]:
            self.free(request)
