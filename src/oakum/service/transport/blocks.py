"""What a sender and its readers agree on.

A block is a header, the arrays' bytes, the pickle, and a table of where those bytes lie. Its offset and
capacity never change, so a reader may keep it mapped. Each word of the header is a claim on the block, which
is reused only when all are zero: the first says that a reply is unread, and the rest are borrowers' pids.
"""

import os
import struct

from oakum._native import HostMapping
from oakum.core.errors import Unavailable

#: The most bytes in a parcel.
INLINE = 32 << 10

HEADER = 64
ALIGNMENT = 64
UNREAD = 0

#: A zero, where a pickle has 0x80; the block's offset and capacity; the starts of the pickle and the table,
#: and the table's end; a serial number.
REFERENCE = struct.Struct("=x6Q")
#: A stretch's start and size, and whether it came from a buffer that is not an array of a known kind.
STRETCH = struct.Struct("=QQ?")


def size_of(parcel: bytes) -> int:
    """The bytes that the packed value takes."""
    return len(parcel) if parcel[0] else REFERENCE.unpack(parcel)[4]


def claims_of(mapping: HostMapping) -> memoryview:
    return memoryview(mapping)[:HEADER].cast("i")


class File:
    """A descriptor that closes with its last reference, so never under a thread that is using it."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._close = os.close  # The module may be gone by the time this is.

    def __del__(self) -> None:
        self._close(self.fd)


def opened(file: File | None) -> File:
    if file is None:
        raise Unavailable("The service has been closed.")
    return file
