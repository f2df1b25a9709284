"""The books: what each request should get, what it got, and how often it ran."""

import contextlib
import itertools
import threading
import traceback
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import oakum
from oakum.core.locks import new_lock

_MOST_PROBLEMS_KEPT = 20


def no_excuse(error):
    return None


@dataclass(eq=False)
class Entry:
    """One request. It must give ``answer``, or if ``raises`` is set, that error with ``word`` in its text."""

    ticket: int
    kind: str
    answer: object = None
    raises: type[BaseException] | None = None
    word: str = ""
    excuse: Callable[[BaseException], str | None] = no_excuse
    """Names the injected fault, if any, that explains another error."""
    is_logged: bool = False
    """Whether a worker logs each run of it."""
    outcome: str | None = None


class Audit:
    def __init__(self):
        self.requests, self.faults, self.excused, self.problems = Counter(), Counter(), Counter(), Counter()
        self.details = []
        self._lock = new_lock()
        self._tickets = itertools.count(1)
        self._entries = {}
        self._forestalled = set()

    def begin(self, kind, **expectations):
        with self._lock:
            entry = Entry(next(self._tickets), kind, **expectations)
            self._entries[entry.ticket] = entry
            self.requests[kind] += 1
        return entry

    def watch(self, entry, function, /, *args, **kwargs):
        """Judges what ``function`` returns or raises."""
        try:
            value = function(*args, **kwargs)
        except Exception as error:
            self.failed(entry, error)
        else:
            self.answered(entry, value)

    def answered(self, entry, value):
        if entry.raises is not None:
            self.problem("wrong", f"{_name(entry)} gave {value!r:.200} in place of {entry.raises.__name__}.")
        elif not _same(value, entry.answer):
            self.problem("wrong", f"{_name(entry)} gave {value!r:.200} in place of {entry.answer!r:.200}.")
        self._end(entry, "answered")

    def failed(self, entry, error):
        if type(error) is entry.raises and entry.word in str(error):
            self.fault(entry.kind)
        elif cause := entry.excuse(error):
            with self._lock:
                self.excused[cause] += 1
                if entry.raises is not None:
                    self._forestalled.add(entry.kind)
        else:
            self.problem("unexplained", f"{_name(entry)} raised:\n{describe(error)}")
        self._end(entry, "refused" if isinstance(error, oakum.Busy) else "failed")

    def cancelled(self, entry):
        self.fault(entry.kind)
        self._end(entry, "cancelled")

    def fault(self, kind):
        with self._lock:
            self.faults[kind] += 1

    def untried(self):
        """The faults that have never struck, because each time another one got there first."""
        with self._lock:
            return self._forestalled - self.faults.keys()

    def require(self, condition, text):
        if not condition:
            self.problem("broken", text)

    def problem(self, kind, text):
        with self._lock:
            self.problems[kind] += 1
            if len(self.details) < _MOST_PROBLEMS_KEPT:
                self.details.append(f"{kind}: {text}")

    def reconcile(self, runs):
        """Closes the books when nothing is running. ``runs`` counts each ticket's runs in the workers."""
        with self._lock:
            entries, self._entries = self._entries, {}
        for ticket in runs.keys() - entries.keys():
            self.problem("duplicated", f"Request {ticket} ran after its round had ended.")
        for ticket, entry in entries.items():
            if entry.outcome is None:
                self.problem("lost", f"{_name(entry)} got no answer and no error.")
            if entry.outcome == "refused" and runs[ticket]:
                self.problem("wrong", f"{_name(entry)} raised Busy, and ran all the same.")
            elif runs[ticket] > 1:
                self.problem("duplicated", f"{_name(entry)} ran {runs[ticket]} times.")
            elif entry.is_logged and entry.outcome == "answered" and not runs[ticket]:
                self.problem("wrong", f"{_name(entry)} was answered without having run.")

    def _end(self, entry, outcome):
        if entry.outcome is not None:
            self.problem("duplicated", f"{_name(entry)} was {entry.outcome}, and then {outcome}.")
        entry.outcome, entry.answer = outcome, None


class Spell:
    """The stretches of time in which a fault is being injected that may strike any request."""

    def __init__(self):
        self._lock = threading.Lock()
        self._begun = self._ended = 0

    @contextlib.contextmanager
    def cast(self):
        with self._lock:
            self._begun += 1
        try:
            yield
        finally:
            with self._lock:
                self._ended += 1

    def since_now(self):
        """A function that tells whether any stretch has overlapped the time since this call."""
        ended = self._ended
        return lambda: self._begun > ended


def describe(error):
    return "".join(traceback.format_exception(error))[-3000:].rstrip()


def _name(entry):
    return f"Request {entry.ticket} ({entry.kind})"


def _same(value, expected):
    if isinstance(expected, np.ndarray):
        return type(value) is np.ndarray and value.dtype == expected.dtype and np.array_equal(value, expected)
    return type(value) is type(expected) and value == expected
