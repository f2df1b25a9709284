"""The reader's side: turns one sender's parcels back into values."""

import os
import pickle
import weakref
from typing import Any

from oakum._native import HostMapping
from oakum.core.locks import new_lock
from oakum.service.transport.blocks import REFERENCE, STRETCH, UNREAD, File, claims_of, opened

_MOST_MAPPINGS = 1024

# A weak reference calls back only while it is itself alive, and a loan may outlast its Inbox.
_loans: dict[int, weakref.ref[HostMapping]] = {}


class Inbox:
    """Takes over ``fd``, a descriptor of the sender's memfd. Thread-safe, and outlives the sender."""

    def __init__(self, fd: int) -> None:
        self._file: File | None = File(fd)
        self._mappings: dict[int, HostMapping] = {}  # By offset. The most recently used is last.
        self._lock = new_lock()

    def take(self, parcel: bytes) -> Any:
        """A value that owns its memory. The block is free afterwards, even if unpickling fails."""
        if parcel[0]:
            return pickle.loads(parcel)
        mapping = self._map(parcel)
        try:
            return _unpickle(parcel, memoryview(mapping).toreadonly())
        finally:
            claims_of(mapping)[UNREAD] = 0

    def discard(self, parcel: bytes) -> None:
        """Frees a reply that nobody is waiting for."""
        if not parcel[0]:
            claims_of(self._map(parcel))[UNREAD] = 0

    def borrow(self, parcel: bytes) -> Any:
        """A value whose large arrays lie in the block, which is not reused while any of them lives."""
        if parcel[0]:
            return pickle.loads(parcel)
        mapping = self._map(parcel, whole=False)
        claims = claims_of(mapping)
        # Workers get a parcel one after another, so no two look for a slot at once.
        slot = next((slot for slot, claim in enumerate(claims) if slot != UNREAD and not claim), None)
        if slot is None:
            return _unpickle(parcel, memoryview(mapping).toreadonly())
        # Private, so that a request which runs again finds its arguments as they were sent.
        offset, _, _, _, size, _ = REFERENCE.unpack(parcel)
        own = HostMapping(opened(self._file).fd, offset, size, True, private=True)
        own.prefault(size)
        return _unpickle(parcel, memoryview(_lend(own, claims, slot)))

    def close(self) -> None:
        """Borrowed arrays stay valid. It takes no lock, so a forked child may call it."""
        self._file = None
        self._mappings = {}

    def _map(self, parcel: bytes, *, whole: bool = True) -> HostMapping:
        offset, capacity, _, _, size, _ = REFERENCE.unpack(parcel)
        with self._lock:
            mappings = self._mappings
            mapping = mappings.pop(offset, None)
            if mapping is None:
                file = opened(self._file)
                mapping = HostMapping(file.fd, offset, capacity, True)
                mapping.prefault(size if whole else 0)
            mappings[offset] = mapping
            if len(mappings) > _MOST_MAPPINGS:
                del mappings[next(iter(mappings))]
        return mapping


def _lend(mapping: HostMapping, claims: memoryview, slot: int) -> HostMapping:
    pid = os.getpid()

    def end(loan: object, getpid: Any = os.getpid, loans: Any = _loans) -> None:
        del loans[id(loan)]
        if getpid() == pid:  # A forked child has only a copy of the loan.
            claims[slot] = 0

    alias = mapping.alias()
    loan = weakref.ref(alias, end)
    _loans[id(loan)] = loan
    claims[slot] = pid
    return alias


def _unpickle(parcel: bytes, block: memoryview) -> Any:
    """Arrays are built on a writable ``block``, and copy themselves out of a read-only one."""
    _, _, pickle_start, table_start, end, _ = REFERENCE.unpack(parcel)
    buffers = [
        bytearray(block[start : start + size]) if foreign and block.readonly else block[start : start + size]
        for start, size, foreign in STRETCH.iter_unpack(block[table_start:end])
    ]
    return pickle.loads(block[pickle_start:table_start], buffers=buffers)
