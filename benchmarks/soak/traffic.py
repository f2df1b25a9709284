"""Requests to a service, made in every way that it can be called."""

import asyncio
import contextlib
import itertools
import threading
from concurrent import futures
from functools import partial

import numpy as np

import oakum
from benchmarks.soak import engines
from benchmarks.soak.audit import no_excuse
from benchmarks.soak.machine import KIB, MIB, is_simulated
from benchmarks.soak.model import Refused

# What each poison must raise, and a word of its message.
HARMLESS = {
    "exception": (Refused, "<{ticket}>"),
    "unpicklable_error": (Refused, "<{ticket}>"),
    "unpicklable_result": (TypeError, "pickle"),
}
EXHAUSTING = {"too_large": (oakum.TooLarge, "cuda:"), "out_of_memory": (oakum.OutOfMemory, "cuda:")}
SIMULATED = {"failed_driver_call": (oakum.OakumError, "999")}
FATAL = {
    "bad_store": (oakum.ContextLost, "ILLEGAL_ADDRESS"),
    "bad_index": (oakum.ContextLost, "killed the context"),
    "segfault": (oakum.WorkerDied, "SIGSEGV"),
    "abort": (oakum.WorkerDied, "SIGABRT"),
    "exit": (oakum.WorkerDied, "status 3"),
    "stall": (oakum.DeadlineExceeded, "timeout="),
    "hang": (oakum.DeadlineExceeded, "timeout="),
}
POISONS = HARMLESS | EXHAUSTING | SIMULATED | FATAL

_SHORT_TIMEOUT = 0.2
_LARGEST_FRAME = 6 * MIB


class Traffic:
    """``excuse()`` gives a request's ``Entry.excuse``, as of the moment that it is made."""

    def __init__(self, stage, name, service, excuse=lambda: no_excuse, is_logged=True):
        self._audit, self._patience = stage.audit, stage.patience
        self._name, self._service, self._excuse = name, service, excuse
        self._is_logged = is_logged

    def honest(self):
        return [self.call] * 6 + [
            self.burst,
            self.map,
            self.stream,
            self.acall,
            self.cancel,
            self.drop_stream,
        ]

    def harmless(self):
        return [self.impatient, self.unpicklable_argument, *(partial(self.poison, name) for name in HARMLESS)]

    def exhausting(self, limit):
        poisons = EXHAUSTING | SIMULATED if is_simulated() else EXHAUSTING
        scenes = [partial(self.split, limit), self.fall_back]
        return scenes + [partial(self.poison, name) for name in poisons]

    def fatal(self):
        return [self.poisoned_stream, *(partial(self.poison, name) for name in FATAL)]

    # Scenes

    def call(self, chance):
        entry, request = self._request("call", chance)
        self._audit.watch(entry, self._service, request)

    def burst(self, chance):
        self._collect([self._submit("submit", chance) for _ in range(chance.randint(2, 24))])

    def map(self, chance):
        made = [self._request("map", chance) for _ in range(chance.randint(1, 24))]
        results = self._service.map((request for _, request in made), return_exceptions=True)
        for (entry, _), result in zip(made, results, strict=True):
            (self._audit.failed if isinstance(result, Exception) else self._audit.answered)(entry, result)

    def acall(self, chance):
        async def one(entry, request):
            try:
                self._audit.answered(entry, await self._service.acall(request))
            except Exception as error:
                self._audit.failed(entry, error)

        async def several():
            await asyncio.gather(*(one(*self._request("acall", chance)) for _ in range(4)))

        asyncio.run(several())

    def frame(self, chance):
        size = round(64 * KIB * (_LARGEST_FRAME / (64 * KIB)) ** chance.random())
        frame = np.random.default_rng(chance.getrandbits(32)).integers(0, 256, (size // 3, 3), np.uint8)
        entry = self._begin("frame")
        entry.answer = engines.shifted(frame, entry.ticket)
        future = self._service.method("frame").submit(entry.ticket, frame)
        frame[:] = 0  # The request has a copy.
        if chance.random() < 0.2 and future.cancel():
            entry.kind = f"{self._name}.cancel"
            self._audit.cancelled(entry)
        else:
            self._collect([(entry, future)])

    def stream(self, chance):
        entry, (ticket, rows, _) = self._request("stream", chance)
        entry.answer = entry.answer.tolist()
        self._audit.watch(entry, lambda: list(self._service.method("each").stream(ticket, rows)))

    def drop_stream(self, chance):
        entry, (ticket, rows, _) = self._request("drop_stream", chance)
        entry.answer = entry.answer.tolist()[: chance.randint(1, len(rows))]
        stream = self._service.method("each").stream(ticket, rows)
        with stream if chance.random() < 0.5 else contextlib.nullcontext():
            self._audit.watch(entry, list, itertools.islice(stream, len(entry.answer)))

    def cancel(self, chance):
        """A slow request, and others behind it, so that both running and queued ones are cancelled."""
        slow = self._begin("cancel")
        slow.answer = slow.ticket
        sent = [(slow, self._service.submit((slow.ticket, None, "dawdle")))]
        sent += [self._submit("cancel", chance) for _ in range(5)]
        futures.wait([future for _, future in sent], chance.uniform(0, 0.01))
        for entry, future in chance.sample(sent, 4):
            if future.cancel():
                self._audit.cancelled(entry)
        self._collect([(entry, future) for entry, future in sent if not future.cancelled()])

    def impatient(self, chance):
        entry, request = self._request("impatient", chance)
        otherwise = entry.excuse
        entry.excuse = lambda error: "it would not wait" if type(error) is oakum.Busy else otherwise(error)
        self._audit.watch(entry, self._service.options(wait=chance.choice([0, 0.002, 0.02])), request)

    def unpicklable_argument(self, chance):
        entry = self._begin("unpicklable_argument", raises=TypeError, word="pickle")
        self._audit.watch(entry, self._service, (entry.ticket, threading.Lock(), None))

    def split(self, limit, chance):
        entry, (ticket, rows, _) = self._request("split", chance, most_rows=32)
        greedy = self._service.method("greedy")
        self._audit.watch(entry, greedy, ticket, rows, np.arange(len(rows)), limit // 16)

    def fall_back(self, chance):
        entry, (ticket, rows, _) = self._request("fall_back", chance)
        self._audit.watch(entry, self._service.method("fits_only_the_host"), ticket, rows)

    def poison(self, name, chance):
        """With innocent requests on either side, which may be waiting on the same worker."""
        entry, view = self._poisoned(name, name)
        request = (entry.ticket, None, name)
        sent = [self._submit("beside_poison", chance) for _ in range(chance.randrange(3))]
        if chance.random() < 0.5:
            self._audit.watch(entry, view, request)
        else:
            sent.append((entry, view.submit(request)))
        self._collect(sent + [self._submit("beside_poison", chance) for _ in range(3)])

    def poisoned_stream(self, chance):
        poison = chance.choice(["bad_store", "segfault", "exit", "exception"])
        (entry, view), rows, items = self._poisoned("poisoned_stream", poison), engines.some_rows(chance), []
        self._audit.watch(entry, lambda: items.extend(view.method("each").stream(entry.ticket, rows, poison)))
        if items != engines.looked_up(rows, entry.ticket).tolist()[: len(items)]:
            self._audit.problem("wrong", f"Stream {entry.ticket} yielded {items} before its fault.")

    # Their parts

    def _begin(self, kind, **expectations):
        return self._audit.begin(
            f"{self._name}.{kind}", excuse=self._excuse(), is_logged=self._is_logged, **expectations
        )

    def _request(self, kind, chance, most_rows=64):
        entry, rows = self._begin(kind), engines.some_rows(chance, most_rows)
        entry.answer = engines.looked_up(rows, entry.ticket)
        return entry, (entry.ticket, rows, None)

    def _poisoned(self, kind, poison):
        raises, word = POISONS[poison]
        entry = self._begin(kind, raises=raises)
        entry.word = word.format(ticket=entry.ticket)
        is_endless = raises is oakum.DeadlineExceeded
        return entry, self._service.options(timeout=_SHORT_TIMEOUT) if is_endless else self._service

    def _submit(self, kind, chance):
        entry, request = self._request(kind, chance)
        return entry, self._service.submit(request)

    def _collect(self, sent):
        """A future that stays unfinished leaves its entry open, which the audit reports."""
        done = futures.wait([future for _, future in sent], self._patience).done
        for entry, future in sent:
            if future in done:
                self._audit.watch(entry, future.result)
