"""Steps 1 to 4 of the ladder, which keep a call on its device: again, alone, with more room, split."""

import threading
from concurrent.futures import CancelledError
from typing import Any

from oakum import _native
from oakum.core.classification import Fault, needed_bytes, summarize
from oakum.core.errors import TooLarge
from oakum.core.events import emit
from oakum.devices import copies
from oakum.devices.device import Device
from oakum.memory import caches
from oakum.recovery import leftovers, scheduler
from oakum.recovery.attempts import Attempts
from oakum.recovery.failures import Failure, diagnose
from oakum.recovery.joining import join, looks_like_outputs
from oakum.recovery.sizing import Fit

_UNFINISHED = object()

# A call that is alone may be waiting for guarded calls in threads of its own, which it is shutting out.
_MOST_SECONDS_ALONE = 30.0


class Ladder:
    """One call's attempts on one device, once the first has failed or the batch is known to be too large."""

    def __init__(self, call: Attempts, device: Device, *, whole: bool = False) -> None:
        """``whole`` says that the call has been tried in one piece, whatever has been learned since."""
        self._call, self._device, self._job = call, device, call.job
        self._length = call.batch.length if call.batch else 1
        self._most = self._size = call.largest_piece or self._length
        self._results: list[Any] = []
        self._sizes: list[int] = []
        self._done = 0
        self._saved = call.saved  # For the attempt in progress.

        self._tried: dict[str, None] = {}
        self._tidied = False  # Since the last piece that ran.
        self._seated = call.host or call
        self._may_be_alone = not call.nested
        self._alarm: threading.Timer | None = None
        # The mark and the bytes held before the attempt, or before an earlier one that could not be judged.
        self._since = 0
        self._before: int | None = None
        self._unjudged = False

        self._fit = self._job.fits.get(call.fit_key(device))
        self._known = 0  # While it probes, the size to go back to.
        self._shrunk = self._probe_failed = False
        self._room = 0
        if self._fit and self._fit.size < self._most and not whole:
            self._size, self._room = self._fit.size, leftovers.room(device)
            if self._fit.is_time_to_probe(self._room):
                self._probe_beyond(self._size)

    def climb(self, failure: Failure | None = None, since: int = 0, before: int | None = None) -> Any:
        """The call's result, or else the last ``Failure``. The arguments describe an attempt already made."""
        self._since, self._before = since, before
        try:
            return self._climb(failure)
        finally:
            if self._alarm is not None:
                self._alarm.cancel()

    def _climb(self, failure: Failure | None) -> Any:
        while True:
            if failure is not None and (final := self._recover(failure)):
                final.tried = list(self._tried)
                return final
            if self._call.cancelled:
                raise CancelledError
            try:
                if (result := self._advance()) is not _UNFINISHED:
                    self._remember()
                    return result
                failure = None
            except Exception as error:
                if (failure := diagnose(error, self._device)) is None:
                    raise

    def _advance(self) -> Any:
        """Runs the whole call, or its next piece, or joins the pieces."""
        call, device = self._call, self._device
        if not self._tidied:
            scheduler.note_company(self._seated, device)
        if not self._unjudged:
            exact = self._tidied or self._known
            self._since = copies.mark()
            self._before = caches.held_bytes(device._ordinal) if exact else leftovers.baseline(device)
        if self._done == self._length and self._results:
            self._saved = []
            return call.attempt(device, join, (self._job.name, self._results, self._sizes), {})
        size = self._next_size()
        if call.batch is None or size == self._length:
            result = call.attempt(device, self._job.function, call.args, call.kwargs)
            self._sizes.append(size)
            return result
        piece = call.batch.piece(self._done, self._done + size)
        self._saved = call.save(*piece)
        self._results.append(call.attempt(device, self._job.function, *piece))
        self._sizes.append(size)
        self._done += size
        self._tidied = self._unjudged = False
        if self._known and size == self._size:
            self._probe_beyond(size)
        return _UNFINISHED

    def _next_size(self) -> int:
        size = min(self._size, self._length - self._done)
        # Only pieces of two sizes show whether a list has an entry for each item, or for each output.
        is_last_of_equals = self._done + size == self._length and set(self._sizes) == {size}
        return (
            size - 1
            if size > 1 and is_last_of_equals and self._results and looks_like_outputs(self._results[0], size)
            else size
        )

    def _probe_beyond(self, size: int) -> None:
        self._known, self._size = size, min(2 * size, self._most)

    def _recover(self, failure: Failure) -> Failure | None:
        """Takes the next step, or returns the failure that ends the climb."""
        with caches.visiting(self._device._ordinal):  # Destructors free memory on the thread's device.
            failure.let_go()
        if failure.fault is Fault.context_lost:
            return failure
        size = self._next_size()
        probing, was_tidy, crowded = 0 < self._known < size, self._tidied, self._seated.crowded
        try:
            released = self._tidy(thorough=not (probing or was_tidy))
        except Exception as error:
            fatal = diagnose(error, self._device)
            if fatal is None or fatal.fault is not Fault.context_lost:
                raise
            return fatal

        if not (self._job.policy.retry and self._call.rewind(self._saved, failure)):
            return failure
        if probing:
            self._size, self._known, self._probe_failed = self._known, 0, True
            self._announce("split", failure, size=size, new_size=self._size, probe=True)
        elif not was_tidy:
            self._tried["emptying caches"] = None
            self._announce("retry", failure, step="empty_cache", released=released)
        elif crowded and not isinstance(failure.error, TooLarge) and self._get_alone():
            self._tried["running alone"] = None
            self._announce("retry", failure, step="alone")
        elif self._ask_neighbours(failure):
            self._tried["asking the neighbours"] = None
            self._announce("retry", failure, step="neighbours")
        elif size > 1:
            self._size, self._known, self._shrunk = (size + 1) // 2, 0, True
            self._announce("split", failure, size=size, new_size=self._size)
        else:
            if self._shrunk and size:
                self._tried["splitting down to one item"] = None
            return failure
        return None

    def _tidy(self, thorough: bool) -> int:
        call, device = self._call, self._device
        crowded = self._seated.crowded
        # From here on counts for the next attempt: a call that ends before it begins leaves a cache.
        scheduler.note_company(self._seated, device)
        released = leftovers.tidy(device, collect=thorough or leftovers.has_grown(device, self._before))
        crowded = crowded or self._seated.crowded
        self._tidied = True
        # Other calls' memory would look like a leak, so the verdict waits until this one has failed alone.
        self._unjudged = crowded and self._before is not None
        if not crowded:
            names, kept = leftovers.drop_keepers(device, self._since, self._before)
            if names:
                emit("rebuild", device, self._job.name, Fault.out_of_memory, objects=names, kept=kept)
        if call.batch is not None:
            self._room = max(self._room, leftovers.room(device))
        return released

    def _ask_neighbours(self, failure: Failure) -> bool:
        """For a shortage that the core did not see. Its own limit is no reason."""
        device = self._device
        if device.type == "cpu" or isinstance(failure.error, TooLarge):
            return False
        index, needed = device._ordinal, needed_bytes(failure.error) or 0
        is_limited = _native.room(index) <= max(needed, _native.device_memory(index)[0])
        return not is_limited and _native.make_room(index, needed)

    def _get_alone(self) -> bool:
        if not self._may_be_alone:
            return False
        self._may_be_alone = False
        if not self._call.sit_alone():
            self._tried["waiting in vain for other calls to end"] = None
            return False
        self._alarm = threading.Timer(_MOST_SECONDS_ALONE, scheduler.share, (self._call,))
        self._alarm.daemon = True
        self._alarm.start()
        scheduler.note_company(self._call, self._device)
        leftovers.tidy(self._device)  # The others have left caches of their own.
        return True

    def _announce(self, kind: str, failure: Failure, **details: object) -> None:
        self._job.tally.counts["retries" if kind == "retry" else "splits"] += 1
        emit(kind, self._device, self._job.name, failure.fault, **details, error=summarize(failure.error))

    def _remember(self) -> None:
        """Only a call that finishes teaches a size, so an item that fits nowhere slows no later call."""
        key, fits = self._call.fit_key(self._device), self._job.fits
        if self._shrunk:
            fits[key] = Fit(self._size, self._room)
        elif self._fit and self._probe_failed:
            fits[key] = self._fit.after_failed_probe(self._size, self._room)
        elif self._fit and self._known:
            fits[key] = self._fit.after_good_probe(max(self._sizes))
