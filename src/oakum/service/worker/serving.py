"""A loaded worker's loop: it reads the supervisor's messages, and runs one request or batch at a time."""

import math
import os
import select
import sys
import time
import weakref
from typing import NoReturn

from oakum import _native
from oakum.service import weights
from oakum.service.protocol import Block, Credit, Exit, Leave, Park, Release, Return, Runs
from oakum.service.transport.channel import Channel, File
from oakum.service.transport.inbox import Inbox
from oakum.service.transport.spinning import Spinner
from oakum.service.worker.backlog import Backlog
from oakum.service.worker.handlers import Handler, Handlers
from oakum.service.worker.leaving import Absence
from oakum.service.worker.request import Request
from oakum.service.worker.running import Runner

TRIM_SECONDS = 1.0
# About how long a reply takes to reach its client, and the next request to come back.
_SPIN_SECONDS = 200e-6


class Server:
    def __init__(self, channel: Channel, runner: Runner, handlers: Handlers) -> None:
        self._channel, self._runner, self._has_batches = channel, runner, handlers.has_batches
        self._backlog = Backlog(runner, handlers, self._forget)
        runner.await_credit = self._await_credit
        self._inbox, self._absence = Inbox(), Absence(runner.device._ordinal, runner.forwarder)
        self._arenas: weakref.WeakValueDictionary[int, File] = weakref.WeakValueDictionary()
        """Each is held by the requests that lie in it."""
        self._streams: dict[int, Request] = {}
        self._poller = select.poll()
        self._poller.register(channel.socket, select.POLLIN)
        self._spinner, self._trim_at = Spinner(_SPIN_SECONDS), 0
        os.register_at_fork(before=self._inbox.make_loans_private)

    def run(self) -> NoReturn:
        backlog = self._backlog
        while True:
            while self._has_batches and self._listen(0):
                pass
            if work := backlog.take():
                self._serve(*work)
                del work
            else:
                self._listen(self._seconds_to_wait())

    def _seconds_to_wait(self) -> float:
        due = self._backlog.due
        return TRIM_SECONDS if due == math.inf else min(max(0.0, due - time.monotonic()), TRIM_SECONDS)

    def _serve(self, requests: list[Request], batched: Handler | None) -> None:
        if batched is None:
            self._runner.run_one(requests[0])
            self._streams.pop(requests[0].ticket, None)
        else:
            self._runner.run_batch(requests, batched)
            self._backlog.running.discard(batched)
        self._inbox.recycle()

    def _forget(self, request: Request) -> None:
        self._streams.pop(request.ticket, None)
        request.close()

    def _listen(self, seconds: float) -> bool:
        """Handles one message, if it comes in time."""
        is_ready = self._spinner.wait(self._poller.poll, seconds * 1000)
        if self._runner.finished_at > self._trim_at or (seconds == TRIM_SECONDS and not is_ready):
            self._trim_at = time.monotonic_ns() + int(TRIM_SECONDS * 1e9)
            self._inbox.trim()
            self._runner.outbox.trim()
        try:
            message, files = (is_ready and self._channel.receive()) or (None, None)
        except EOFError:
            sys.exit()
        if type(message) is Runs:
            self._accept(message, files)
        elif type(message) is Release:
            self._runner.outbox.release(message.block)
        elif type(message) is Credit and (stream := self._streams.get(message.id)):
            self._give_credit(stream, message.count)
        elif type(message) is Exit:
            if message.parks:
                weights.park()
            _native.release_others()
            sys.exit()
        elif type(message) is Park:
            self._absence.park(message)
        elif type(message) is Leave:
            self._absence.leave(message)
        elif type(message) is Return:
            self._absence.come_back(message)
        return message is not None

    def _accept(self, message: Runs, files: list[File] | None) -> None:
        arenas: dict[int, File | None] = {}
        for order in message.runs:
            arena = None
            if type(block := order.parcel) is Block:
                if block.arena not in arenas:
                    arenas[block.arena] = (
                        self._arenas.setdefault(block.arena, files[len(arenas)])
                        if files
                        else self._arenas.get(block.arena)
                    )
                arena = arenas[block.arena]
            request = Request(order, arena, self._inbox, self._runner.tickets)
            if order.is_stream:
                self._streams[order.ticket] = request
            self._backlog.arrivals.append(request)

    def _give_credit(self, stream: Request, count: int) -> None:
        stream.credit += count
        stream.is_closed = stream.is_closed or not count

    def _await_credit(self, stream: Request, sent: int) -> None:
        self._catch_up()
        if sent >= stream.credit and not stream.is_closed:
            self._runner.tickets.set_paused(stream.ticket, time.monotonic_ns())
            self._pause(stream, sent)
            self._runner.tickets.set_paused(stream.ticket, 0)

    def _catch_up(self) -> None:
        while self._listen(0):
            pass

    def _pause(self, stream: Request, sent: int) -> None:
        while sent >= stream.credit and not stream.is_closed:
            self._listen(TRIM_SECONDS)
