"""The memfds that hold weights on the host."""

import os

from oakum._native import CPU, HostMapping, copy_bytes
from oakum.core import memfd


def create(size: int) -> int:
    fd = memfd.create("oakum-weights", sealable=True)
    try:
        os.ftruncate(fd, size)
    except BaseException:
        os.close(fd)
        raise
    return fd


def write(fd: int, offset: int, place: int, address: int, size: int) -> None:
    """Copies into the file from an address on any device."""
    lead = offset % os.sysconf("SC_PAGESIZE")
    window = HostMapping(fd, offset - lead, lead + size, True)
    window.prefault(lead + size)
    copy_bytes(CPU, window.ptr + lead, place, address, size)
