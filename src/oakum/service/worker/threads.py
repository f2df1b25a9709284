"""A worker with ``concurrency``: its main thread reads the messages, and other threads run the requests."""

import os
import select
import threading
from typing import NoReturn

from oakum.service.protocol import Runs
from oakum.service.transport.channel import Channel, File
from oakum.service.transport.spinning import Spinner
from oakum.service.worker.handlers import Handler, Handlers
from oakum.service.worker.request import Request
from oakum.service.worker.running import Runner
from oakum.service.worker.serving import TRIM_SECONDS, Server
from oakum.service.worker.thread_settings import start_like_this_one


class ThreadedServer(Server):
    def __init__(self, channel: Channel, runner: Runner, handlers: Handlers, concurrency: int) -> None:
        super().__init__(channel, runner, handlers)
        self._concurrency, self._pid = concurrency, os.getpid()
        self._spinner = Spinner(0)  # It would keep the GIL from the requests.
        self._taking = threading.Lock()
        """Only the thread that holds it waits for a change, so one message wakes one thread."""
        self._changed = threading.Event()
        self._resumptions: dict[Request, threading.Event] = {}
        self._is_stopped = False
        self._endings: list[BaseException] = []
        self._ended = File(os.eventfd(0))
        self._poller.register(self._ended.fd, select.POLLIN)

    def run(self) -> NoReturn:
        try:
            for _ in range(self._concurrency):
                start_like_this_one(self._work, "oakum-request")
            while not self._endings:
                self._listen(TRIM_SECONDS)
            raise self._endings[0]
        finally:
            self._is_stopped = True
            self._changed.set()

    def _work(self) -> None:
        try:
            while work := self._take():
                self._serve(*work)
                if work[1] is not None and work[1].is_capped:
                    self._changed.set()
                del work
        except BaseException as ending:  # SystemExit ends the worker, as it would in the main thread.
            if os.getpid() != self._pid:
                code = ending.code or 0 if isinstance(ending, SystemExit) else 1
                os._exit(code if isinstance(code, int) else 1)
            self._endings.append(ending)
            os.eventfd_write(self._ended.fd, 1)

    def _take(self) -> tuple[list[Request], Handler | None] | None:
        with self._taking:
            while True:
                self._changed.clear()
                if self._is_stopped:
                    return None
                if work := self._backlog.take():
                    return work
                self._changed.wait(self._seconds_to_wait())

    def _accept(self, message: Runs, files: list[File] | None) -> None:
        super()._accept(message, files)
        self._changed.set()

    def _give_credit(self, stream: Request, count: int) -> None:
        super()._give_credit(stream, count)
        if resumed := self._resumptions.get(stream):
            resumed.set()

    def _catch_up(self) -> None:
        """The main thread does."""

    def _pause(self, stream: Request, sent: int) -> None:
        resumed = self._resumptions[stream] = threading.Event()
        if sent >= stream.credit and not stream.is_closed:
            resumed.wait()
        del self._resumptions[stream]


def make_server(channel: Channel, runner: Runner, handlers: Handlers, concurrency: int) -> Server:
    if concurrency == 1:
        return Server(channel, runner, handlers)
    return ThreadedServer(channel, runner, handlers, concurrency)
