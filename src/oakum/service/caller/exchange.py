"""Requests' way out, and their replies' way back, on whichever thread is concerned."""

import threading
import time
from collections.abc import Callable
from typing import Any

from oakum.core import memfd
from oakum.core.errors import Unavailable
from oakum.core.events import Event
from oakum.core.notes import add_note
from oakum.core.spans import end_request, listeners
from oakum.service import errors, frames
from oakum.service.caller.dispatcher import Dispatcher, Failures, Limits
from oakum.service.caller.link import Link
from oakum.service.caller.notes import Notes
from oakum.service.caller.request import BlockingRequest, Request
from oakum.service.caller.stream import StreamRequest
from oakum.service.messages import CPU
from oakum.service.transport import Outbox, size_of


class Exchange:
    def __init__(self, limits: Limits, post: Callable[[object], None], wake: Callable[[], None]) -> None:
        self.outbox = Outbox(memfd.create("oakum-arguments"))
        self.dispatcher = Dispatcher(limits, self.outbox, post, wake)
        self.notes = Notes()
        self.completed = self.failed = 0
        self.listener: int | None = None
        """The thread that reads replies, and so runs callbacks."""
        self._limits, self._lock = limits, self.dispatcher.lock
        self._finishing: set[Request] = set()
        """On their way from the dispatcher to their outcome, for the sake of a fork in between."""
        self._label = f"The arguments of {limits.name}"

    def send(
        self, request: Request, arguments: object, *, direct: bool = False, patient: bool = False
    ) -> None:
        """A ``patient`` request waits for room in the queue."""
        dispatcher = self.dispatcher
        if dispatcher.refusal is not None:
            dispatcher.admit(request)
        parcel = request.parcel = self.outbox.pack(arguments, self._limits.queue_bytes, self._label)
        request.size = size_of(parcel)
        try:
            with self._lock:
                while patient and dispatcher.refusal is None and dispatcher.why_full(request.size):
                    dispatcher.room_wanted += 1
                    try:
                        dispatcher.room.wait()
                    finally:
                        dispatcher.room_wanted -= 1
                dispatcher.admit(request, direct)
        except BaseException:
            if hasattr(request, "ticket"):  # Ctrl-C, half way in.
                self.withdraw(request, interrupt=True)
            else:
                self.outbox.release(parcel)
            raise

    def call(self, request: BlockingRequest, arguments: object) -> Any:
        if request.thread == self.listener or self.is_reentered():
            self.refuse_to_block()
        try:
            self.send(request, arguments, direct=True)
            link = request.link
            if request.patience and link is not None and not link.has_reply(request.patience):
                with self._lock:
                    self.dispatcher.loosen(request)
            while request.is_direct and link is not None and request.link is link:
                if frame := link.line.recv(frames.LARGEST):
                    self.hear(link, frame)
                else:
                    with self._lock:
                        failures = self.dispatcher.settle([request])
                        failures += self.dispatcher.update(self.dispatcher.router.status)
                    self.deliver(failures, link)
            request.wait()
        except BaseException:
            self.withdraw(request, interrupt=True)
            raise
        return request.outcome()

    def withdraw(self, request: Request, *, interrupt: bool = False) -> None:
        with self._lock:
            self.dispatcher.withdraw(request, interrupt=interrupt)

    def is_reentered(self) -> bool:
        """Whether a signal handler or a finalizer has broken in while this thread is changing the queue."""
        return self._lock._is_owned()  # type: ignore[attr-defined, no-any-return]

    def may_block(self) -> bool:
        return threading.get_ident() != self.listener and not self.is_reentered()

    def refuse_to_block(self) -> None:
        if not self.may_block():
            raise RuntimeError(
                f"A callback or a signal handler cannot wait for {self._limits.name}, because the answers "
                "are not read until it returns. Use .submit(...), or hand the work to another thread."
            )

    def hear(self, link: Link, frame: bytes) -> None:
        ticket, kind = frames.REPLY.unpack_from(frame)
        parcel = frame[frames.REPLY.size :]
        request = link.sent.get(ticket)
        if kind == frames.NOTE:
            self.notes.deliver(link.inbox.take(parcel))
            return
        value = None
        if request is None or request.is_unheard:
            if parcel:
                link.inbox.discard(parcel)
            if request is None or kind == frames.ITEM:
                return
        elif parcel:
            try:
                value = link.inbox.take(parcel)
            except errors.containable() as error:
                add_note(error, f"The worker's answer to {self._limits.name} could not be unpickled here.")
                self._fail_to_read(link, request, error, is_last=kind != frames.ITEM)
                return
        if kind == frames.ITEM:
            assert isinstance(request, StreamRequest)
            self._note_fallback(link, request)
            request.add(value, link.device)
        elif kind == frames.DIVERT:
            with self._lock:
                failures = self.dispatcher.divert(request, link.place)
            self.deliver(failures)
        else:
            self._finishing.add(request)
            try:
                self._finish(link, request, value, kind == frames.ERROR)
            finally:
                self._finishing.discard(request)

    def disinherit(self, reason: str) -> None:
        """In a forked child, to which no answer will come."""
        self.dispatcher.refusal = reason
        for request in {*self.dispatcher.requests.values(), *self._finishing}:
            request.disinherit(Unavailable(reason))

    def deliver(self, failures: Failures, link: Link | None = None) -> None:
        with self._lock:
            self.failed += len(failures)
        for request, error in failures:
            if listeners:
                self._record(request, link, error)
            request.fail(error, link.device if link else None)

    def _finish(self, link: Link, request: Request, value: Any, is_error: bool) -> None:
        with self._lock:
            is_heard = self.dispatcher.retire(request)
            self.dispatcher.pump()
            self.completed += is_heard and not is_error
        if request.diversion is not None:
            self._note_fallback(link, request)
        if is_heard and is_error:
            self.deliver([(request, errors.unpack(value))], link)
        elif is_heard:
            if listeners:
                self._record(request, link, None)
            request.succeed(value, link.device)

    def _record(self, request: Request, link: Link | None, error: BaseException | None) -> None:
        name = ".".join(filter(None, [self._limits.name, request.method]))
        end_request(name, request.arrived, link.place if link else None, error)

    def _fail_to_read(self, link: Link, request: Request, error: BaseException, is_last: bool) -> None:
        with self._lock:
            is_heard = not request.is_unheard
            if is_last:
                self.dispatcher.retire(request)
                self.dispatcher.pump()
            else:
                self.dispatcher.withdraw(request)
        self.deliver([(request, error)] if is_heard else [], link)

    def _note_fallback(self, link: Link, request: Request) -> None:
        diversion, request.diversion = request.diversion, None
        if diversion is not None and link.place == CPU:
            name = ".".join(filter(None, [self._limits.name, request.method]))
            self.notes.deliver(Event("fallback", time.time(), diversion[0], name, diversion[1]))
