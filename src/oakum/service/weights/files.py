"""The memfds that hold weights on the host."""

import fcntl
import os

from oakum._native import CPU, HostMapping, copy_bytes


def create(size: int) -> int:
    fd = os.memfd_create("oakum-weights", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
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


def read(fd: int, offset: int, place: int, address: int, size: int) -> None:
    """Copies out of the file to an address on any device."""
    lead = offset % os.sysconf("SC_PAGESIZE")
    window = HostMapping(fd, offset - lead, lead + size, False)
    window.prefault(lead + size)
    copy_bytes(place, address, CPU, window.ptr + lead, size)


def seal(fd: int) -> None:
    """No process can change the file from now on."""
    fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_WRITE | fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
