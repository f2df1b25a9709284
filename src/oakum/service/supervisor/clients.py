"""Each client's channel: its requests in, and their answers out."""

import itertools
import logging
import math
import pickle
import time
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import msgspec

from oakum.core.events import Event
from oakum.service import logs, protocol, status
from oakum.service.protocol import Block, Plan, Problem, Record
from oakum.service.scheduling.actions import Fail
from oakum.service.scheduling.scheduler import Scheduler
from oakum.service.scheduling.state import Client, Request, id_of
from oakum.service.supervisor.access import is_scarce
from oakum.service.supervisor.loop import Loop, WatchedChannel
from oakum.service.transport.blocks import too_many_files
from oakum.service.transport.channel import File, Socket

# A client that stays behind for so long holds back no worker, and its requests' output goes to the owner.
_STALLED_SECONDS = 1.0


class Peer:
    """The supervisor's end of one client."""

    channel: WatchedChannel

    def __init__(self, number: int, row: int) -> None:
        self.number, self.row = number, row
        self.cell = status.CLIENT_ROWS + 2 * row
        self.client = Client(peer=self)
        self.arenas: weakref.WeakValueDictionary[int, File] = weakref.WeakValueDictionary()
        """Each is held by the requests that lie in it."""
        self.unread: dict[tuple[int, int], tuple[Block, WatchedChannel]] = {}
        """The results that it has yet to release, with their workers' channels."""
        self.slowed: list[Callable[[], object]] = []
        """To call once it has caught up."""
        self.slowed_at = math.inf

    def is_stalled(self, now: float) -> bool:
        return now > self.slowed_at + _STALLED_SECONDS

    def let_workers_go(self) -> None:
        while self.slowed:
            self.slowed.pop()()


class Clients:
    def __init__(
        self,
        loop: Loop,
        scheduler: Scheduler,
        plan: Plan,
        page: status.Page,
        page_file: File,
        on_order: Callable[[Peer, Any, list[File] | None], None],
    ) -> None:
        """``on_order`` gets each ``Reload`` and ``Close``, and None for a client that has gone."""
        self.all: dict[Peer, None] = {}
        self._loop, self._scheduler, self._plan, self._on_order = loop, scheduler, plan, on_order
        self._page, self._cells, self._page_file = page, page.cells, page_file
        self._numbers = itertools.count(1)
        self._free_rows = list(reversed(range(status.MOST_CLIENTS)))
        self._announcements: list[Record] = []
        self._announced: dict[Peer, int] = {}
        self.owner: Peer

    def admit(self, stream: Socket) -> Peer:
        peer = Peer(next(self._numbers), self._free_rows.pop())
        peer.channel = WatchedChannel(self._loop, stream, protocol.from_client, partial(self._listen, peer))
        peer.channel.on_flushed = partial(self._caught_up, peer)
        self.all[peer] = None
        self._cells[peer.cell] = self._cells[peer.cell + 1] = 0
        self._cells[status.CLIENTS] = len(self.all) - 1
        self.tell(peer, protocol.Welcome(peer.number, peer.row, self._plan), [self._page_file])
        return peer

    def tell(self, peer: Peer, message: Record, files: Sequence[File] = ()) -> None:
        channel = peer.channel
        if self._announcements:
            for note in self._announcements[self._announced.get(peer, 0) :]:
                channel.tell(note)
            self._announced[peer] = len(self._announcements)
        channel.tell(message, files)
        if channel.unsent:
            self._cells[peer.cell + 1] = 1

    def announce(self, note: Record) -> None:
        """Each client gets it before its next answer, or else at ``finish_announcing``."""
        self._announcements.append(note)

    def finish_announcing(self) -> None:
        notes, announced = self._announcements, self._announced
        self._announcements, self._announced = [], {}
        for peer in self.all if notes else ():
            for note in notes[announced.get(peer, 0) :]:
                self.tell(peer, note)

    def hold_back(self, peer: Peer, resume: Callable[[], object]) -> None:
        """A worker has more for this client than it takes. ``resume`` is called when it may go on."""
        peer.slowed.append(resume)
        if peer is not self.owner:
            peer.slowed_at = min(peer.slowed_at, time.monotonic())

    def tick(self, now: float) -> None:
        for peer in self.all:
            if peer.slowed and peer.is_stalled(now):
                peer.let_workers_go()

    def note_event(
        self,
        kind: str,
        device: str | None,
        name: str,
        reason: str,
        details: dict[str, object],
        request_id: str | None,
    ) -> protocol.Note:
        return protocol.Note(
            pickle.dumps(Event(kind, time.time(), device, name, reason, details, request_id))
        )

    def log(self, level: int, text: str) -> None:
        self.tell(self.owner, protocol.Note(pickle.dumps(logs.make("oakum.serve", level, text))))

    def lend(self, peer: Peer, block: Block, worker: WatchedChannel) -> None:
        if peer.channel.is_open:
            peer.unread[block.arena, block.offset] = block, worker
        else:
            worker.tell(protocol.Release(block))

    def fail(self, action: Fail) -> None:
        request, problem = action.request, action.problem
        if not action.is_refused:
            self.count(request, action.device, problem.kind)
        failed = protocol.Failed(request.id, action.device, problem, action.is_refused, id_of(request))
        self.tell(request.client.peer, failed)

    def count(self, request: Request, device: str | None, error: str | None, batch: int = 0) -> None:
        """Before its client is told, so that ``health`` is never older than an answer."""
        self._cells[status.COMPLETED if error is None else status.FAILED] += 1
        if self._plan.reports_requests and request.client is not self.owner.client:
            self.tell(
                self.owner, protocol.Ended(request.method, request.arrived, device, error or "ok", batch)
            )

    def drop(self, peer: Peer) -> None:
        del self.all[peer]
        peer.channel.close()
        self._caught_up(peer)
        self._free_rows.append(peer.row)
        self._cells[status.CLIENTS] = max(0, len(self.all) - 1)
        for block, worker in peer.unread.values():
            worker.tell(protocol.Release(block))
        peer.unread.clear()
        self._scheduler.leave(peer.client, time.monotonic())
        self._on_order(peer, None, [])

    def _caught_up(self, peer: Peer) -> None:
        self._cells[peer.cell + 1], peer.slowed_at = 0, math.inf
        peer.let_workers_go()

    def _listen(self, peer: Peer) -> None:
        try:
            received = peer.channel.receive()
        except (EOFError, OSError):
            return self.drop(peer)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            return self._drop_garbled(peer, error)
        if received is None:
            return
        message, files = received
        if type(message) is protocol.Submit:
            self._submit(peer, message, files)
        elif type(message) is protocol.Submits:
            for each in message.requests:
                if peer.channel.is_open:
                    self._submit(peer, each, files)
        else:
            self._obey(peer, message, files)

    def _drop_garbled(self, peer: Peer, reason: object) -> None:
        self.log(logging.WARNING, f"Dropped a client that sent a garbled message: {reason}.")
        self.drop(peer)

    def _submit(self, peer: Peer, message: protocol.Submit, files: list[File] | None) -> None:
        now, client, parcel, arena = time.monotonic(), peer.client, message.parcel, None
        timeout, wait = message.timeout, message.wait
        if message.id in client.requests or not (
            (timeout is None or timeout > 0) and (wait is None or wait >= 0)
        ):
            return self._drop_garbled(peer, "its id or its times are wrong")
        if isinstance(parcel, bytes):
            size = len(parcel)
        else:
            size, arena = parcel.size, peer.arenas.get(parcel.arena)
            if arena is None:
                if not files or is_scarce(files[0].fd):
                    text = str(too_many_files(f"The supervisor of {self._plan.name}, for large arguments,"))
                    self._cells[peer.cell] = message.id
                    return self.tell(peer, protocol.Failed(message.id, None, Problem("Busy", text), True))
                arena = peer.arenas[parcel.arena] = files[0]
        request = Request(
            client,
            message.id,
            message.method,
            size,
            timeout,
            wait,
            message.device,
            message.is_stream,
            now,
            (parcel, arena),
            message.extras,
            message.extras.priority if message.extras else 0,
        )
        self._scheduler.submit(request, now)
        self._cells[status.QUEUED] = self._scheduler.dispatcher.queue.length
        self._cells[peer.cell] = message.id
        if message.wants_receipt and message.id in client.requests:
            self.tell(peer, protocol.Receipt(message.id))

    def _obey(self, peer: Peer, message: Any, files: list[File] | None) -> None:
        now, scheduler, requests = time.monotonic(), self._scheduler, peer.client.requests
        match message:
            case protocol.Release(block):
                if lent := peer.unread.pop((block.arena, block.offset), None):
                    lent[1].tell(message)
            case protocol.Credit(id, count):
                if (request := requests.get(id)) and request.worker and count > 0:
                    request.worker.process.assignments.give_credit(request, count)
            case protocol.Cancel(id, kills):
                if request := requests.get(id):
                    scheduler.cancel(request, now, kills=kills)
                else:  # Ctrl-C may have stopped it from being sent.
                    scheduler.versions.forget(peer.client, id)
                    self.tell(peer, protocol.Answer(id, None, None))
            case protocol.Blocked(id, streams):
                scheduler.blocked(
                    peer.client, id, [requests[each] for each in streams if each in requests], now
                )
            case protocol.AwaitReady(id, restarts):
                self._cells[peer.cell] = id
                scheduler.await_ready(peer.client, id, now, restarts=restarts)
            case _:
                self._on_order(peer, message, files)
