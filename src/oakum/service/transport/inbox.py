"""The reader's side: turns parcels back into values."""

import contextlib
import os
import pickle
import time
import weakref
from collections import deque
from typing import Any

from oakum._native import HostMapping
from oakum.service.protocol import Block
from oakum.service.transport.blocks import KEPT_SECONDS, STRETCH, naming_limits
from oakum.service.transport.channel import File

# A smaller block is read in less time than it takes to map.
_MAPPED = 64 << 10
# A smaller array is copied. So one that is kept costs a mapping only if it is at least this large.
_LENT = 256 << 10
# Two for each request of two large batches.
_MOST_MAPPINGS = 512
_PAGE = os.sysconf("SC_PAGESIZE")

# An arena, an offset in it, and whether the mapping is one to lend.
_Key = tuple[int, int, bool]
_Loan = tuple[_Key, HostMapping, "weakref.ref[HostMapping]"]


class Inbox:
    """Safe from any thread. A ``borrower`` is any object that stands for one request."""

    def __init__(self) -> None:
        # Setting up a mapping's pages takes as long as copying them, so mappings are kept for a while.
        self._mappings: dict[_Key, tuple[HostMapping, float]] = {}
        self._loans: dict[object, list[_Loan]] = {}
        self._returned: deque[tuple[_Key, HostMapping]] = deque()

    def take(self, block: Block, file: File, what: str) -> Any:
        """A value that owns its memory."""
        with naming_limits(what):
            return self._unpickle(block, file, None)

    def borrow(self, block: Block, file: File, what: str, borrower: object) -> Any:
        """A value whose large arrays lie in the block until ``end_loans``. A write to one copies the page."""
        try:
            return self._unpickle(block, file, self._loans.setdefault(borrower, []))
        except (OSError, MemoryError):
            with naming_limits(what):  # Only now, since the device waits for each request's microseconds.
                raise

    def end_loans(self, borrower: object) -> None:
        """Each borrowed array that is still alive gets its own memory, so the block can be reused."""
        for key, mapping, alias in self._loans.get(borrower, ()):
            if alias() is not None:
                mapping.make_private()
            else:
                self._returned.append((key, mapping))
        self._loans.pop(borrower, None)

    def recycle(self) -> None:
        """Keeps the mappings of ended loans that were not written to. Finding out can wait for the reply."""
        while self._returned:
            with contextlib.suppress(IndexError):  # Another thread has taken the last.
                key, mapping = self._returned.pop()
                if mapping.is_unwritten():
                    self._keep(key, mapping)

    def make_loans_private(self) -> None:
        """Before a fork, from any thread. The child may read them long after the request."""
        for _, mapping, alias in [loan for loans in list(self._loans.values()) for loan in loans]:
            if alias() is not None:
                mapping.make_private()

    def trim(self, seconds: float = KEPT_SECONDS) -> None:
        """A mapping keeps its arena's memory, even if the sender has gone."""
        long_ago = time.monotonic() - seconds
        for key, (_, used_at) in list(self._mappings.items()):
            if used_at <= long_ago or len(self._mappings) > _MOST_MAPPINGS:
                self._mappings.pop(key, None)

    def _unpickle(self, block: Block, file: File, loans: list[_Loan] | None) -> Any:
        """Arrays are built on a writable buffer, and copy themselves out of a read-only one."""
        if block.size < _MAPPED:
            whole = memoryview(os.pread(file.fd, block.size, block.offset))
        else:
            key = block.arena, block.offset, False
            mapping = self._find(key, file, block.size, prefaults=loans is None)
            self._keep(key, mapping)
            whole = memoryview(mapping).toreadonly()
        buffers: list[Any] = []
        for start, size, is_foreign in STRETCH.iter_unpack(whole[block.table_start : block.size]):
            if loans is not None and size >= _LENT:
                buffers.append(self._lend(block.arena, file, block.offset + start, size, loans))
            else:
                buffers.append(
                    bytearray(whole[start : start + size]) if is_foreign else whole[start : start + size]
                )
        return pickle.loads(whole[block.pickle_start : block.table_start], buffers=buffers)

    def _lend(self, arena: int, file: File, offset: int, size: int, loans: list[_Loan]) -> memoryview:
        lead = offset % _PAGE
        key = arena, offset - lead, True
        mapping = self._find(key, file, lead + size, prefaults=True)
        alias = mapping.alias()
        loans.append((key, mapping, weakref.ref(alias)))
        return memoryview(alias)[lead : lead + size]

    def _find(self, key: _Key, file: File, size: int, *, prefaults: bool) -> HostMapping:
        _, offset, is_lent = key
        mapping, _ = self._mappings.pop(key, (None, 0))
        # One that is lent may be made private, so it must be no larger than the array.
        if mapping is None or mapping.size < size or (is_lent and mapping.size > size + size // 8):
            mapping = HostMapping(file.fd, offset, size, is_lent, private=True)
            mapping.prefault(size if prefaults else 0)
        return mapping

    def _keep(self, key: _Key, mapping: HostMapping) -> None:
        self._mappings[key] = mapping, time.monotonic()
        if len(self._mappings) > _MOST_MAPPINGS:
            self.trim()
