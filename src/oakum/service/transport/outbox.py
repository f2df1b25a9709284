"""The sender's side: packs values, and decides when a block may be used again."""

import itertools
import os
from collections import defaultdict, deque

from oakum._native import CPU, HostMapping, address_of, copy_bytes
from oakum.core.locks import new_lock
from oakum.service.transport.blocks import (
    ALIGNMENT,
    HEADER,
    INLINE,
    REFERENCE,
    STRETCH,
    UNREAD,
    File,
    claims_of,
    opened,
)
from oakum.service.transport.definitions import FrozenClasses
from oakum.service.transport.pickling import Pickler, require_fit

#: The most memory that waits in idle blocks.
IDLE_BYTES = 256 << 20

_SMALLEST_BLOCK = 64 << 10
# So that a worker which keeps every argument does not make each message slower than the last.
_CHECKS_PER_MESSAGE = 16
# Clearing a pickler takes time in proportion to the most objects it has seen, and each takes a byte or more.
_REUSE_PICKLER_BELOW = 1024


class _Block:
    """Its capacity is a power of two, but only the pages that have been written take memory."""

    def __init__(self, file: File, offset: int, capacity: int) -> None:
        self.offset, self.capacity = offset, capacity
        self.mapping = HostMapping(file.fd, offset, capacity, True)
        self.claims = claims_of(self.mapping)
        self.resident = 0


class Outbox:
    """Takes over ``fd``, an empty memfd. Safe from any thread.

    A caller's parcel may be borrowed any number of times until it is released. With ``replies``, a worker's,
    it is taken once, and that frees it.
    """

    def __init__(self, fd: int, replies: bool = False) -> None:
        self.fd = fd
        self._file: File | None = File(fd)
        self._replies = replies
        self._picklers: list[Pickler] = []
        self._classes = FrozenClasses()
        self._lock = new_lock()  # A finalizer may release a parcel while its thread is in here.
        self._serials = itertools.count()
        self._end = 0
        self._sent: dict[bytes, _Block] = {}
        self._claimed: deque[_Block] = deque()
        self._idle: list[_Block] = []  # The most recently used is last.
        self._idle_bytes = 0
        self._erased: defaultdict[int, list[int]] = defaultdict(list)  # Offsets, by capacity.

    def pack(self, value: object, limit: int, what: str) -> bytes:
        """A snapshot of ``value``. ``what`` starts the message of a ``TypeError`` or ``TooLarge``."""
        try:
            pickler = self._picklers.pop()
        except IndexError:
            pickler = Pickler(self._replies, self._classes)
        try:
            pickler.run(value, limit, what)
            pieces = pickler.pieces
            if len(pieces) > 1 or pickler.stretches or len(pieces[0]) > min(INLINE, limit):
                parcel = self._fill_block(pickler, limit, what)
                size = sum(map(len, pieces))
                pickler.stretches.clear()
            else:
                parcel = pieces[0]
                size = len(parcel)
        except BaseException:
            pickler.forget()
            raise
        pickler.reset()
        if size < _REUSE_PICKLER_BELOW:
            self._picklers.append(pickler)
        return parcel

    def release(self, parcel: bytes) -> None:
        """Says that no reader will start on the parcel from now on."""
        if not parcel[0] and (block := self._sent.pop(bytes(parcel), None)):
            with self._lock:
                self._settle(block)

    def forget(self, pid: int) -> None:
        """Ends the loans of a reader that has died."""
        with self._lock:
            for block in [*self._claimed, *list(self._sent.values())]:
                for slot, claim in enumerate(block.claims):
                    if claim == pid and slot != UNREAD:
                        block.claims[slot] = 0
            self._reclaim(len(self._claimed))

    def trim(self) -> None:
        """Gives back the memory of every block that is not in use."""
        with self._lock:
            self._reclaim(len(self._claimed))
            self._shrink_to(0)

    def close(self) -> None:
        """Leaves the blocks to their readers. It takes no lock, so a forked child may call it."""
        self._file = None
        self._sent, self._claimed, self._idle, self._idle_bytes = {}, deque(), [], 0

    def _fill_block(self, pickler: Pickler, limit: int, what: str) -> bytes:
        starts, end = [], HEADER
        for stretch in pickler.stretches:
            starts.append(end)
            end += stretch.size + -stretch.size % ALIGNMENT
        table = b"".join(
            STRETCH.pack(start, stretch.size, stretch.foreign)
            for start, stretch in zip(starts, pickler.stretches, strict=True)
        )
        pickle_start = end
        table_start = pickle_start + sum(map(len, pickler.pieces))
        size = table_start + len(table)
        require_fit(size, limit, what)

        block = self._find_block(size)
        try:
            if size > block.resident:
                block.resident = size
                block.mapping.prefault(size)
            memory = memoryview(block.mapping)
            for start, stretch in zip(starts, pickler.stretches, strict=True):
                stretch.write(memory[start : start + stretch.size])
            for piece in (*pickler.pieces, table):
                view = memoryview(piece)  # So that no other thread resizes it during the copy.
                if end + len(view) > size:
                    raise RuntimeError(f"{what} changed size while being sent.")
                copy_bytes(CPU, block.mapping.ptr + end, CPU, address_of(view), len(view))
                end += len(view)
        except BaseException:
            with self._lock:
                self._settle(block)
            raise
        parcel = REFERENCE.pack(
            block.offset, block.capacity, pickle_start, table_start, size, next(self._serials)
        )
        if self._replies:
            block.claims[UNREAD] = 1
            self._claimed.append(block)
        else:
            self._sent[parcel] = block
        return parcel

    def _find_block(self, size: int) -> _Block:
        capacity = max(_SMALLEST_BLOCK, 1 << (size - 1).bit_length())
        with self._lock:
            file = opened(self._file)
            self._reclaim(_CHECKS_PER_MESSAGE)
            idle = self._idle
            for at in range(len(idle) - 1, -1, -1):
                if idle[at].capacity == capacity:
                    block = idle.pop(at)
                    self._idle_bytes -= block.resident
                    return block
            if self._erased[capacity]:
                return _Block(file, self._erased[capacity].pop(), capacity)
            offset = self._end
            self._end += capacity
            os.ftruncate(file.fd, self._end)
            return _Block(file, offset, capacity)

    def _reclaim(self, most: int) -> None:
        claimed = self._claimed
        for _ in range(min(most, len(claimed))):
            self._settle(claimed.popleft())

    def _settle(self, block: _Block) -> None:
        if self._file is None:
            return
        if any(block.claims):
            self._claimed.append(block)
            return
        self._idle.append(block)
        self._idle_bytes += block.resident
        self._shrink_to(IDLE_BYTES)

    def _shrink_to(self, most: int) -> None:
        idle = self._idle
        while idle and self._idle_bytes > most:
            block = idle.pop(0)
            self._idle_bytes -= block.resident
            block.mapping.erase()
            self._erased[block.capacity].append(block.offset)
