"""Files that live in memory and have no name to clean up.

A Python that was built against an old C library, as conda's are, has neither ``os.memfd_create`` nor the
names of the seals, whatever system it then runs on.
"""

import ctypes
import fcntl
import os

_CLOSE_ON_EXEC, _ALLOW_SEALING = 1, 2
_ADD_SEALS = 1033
_NO_SHRINKING, _NO_GROWING, _NO_WRITING = 2, 4, 8

_memfd_create = ctypes.CDLL(None, use_errno=True).memfd_create


def create(name: str, *, sealable: bool = False) -> int:
    """The descriptor of a new, empty file. ``name`` is what ``/proc`` shows."""
    descriptor: int = _memfd_create(name.encode(), _CLOSE_ON_EXEC | (_ALLOW_SEALING if sealable else 0))
    if descriptor < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return descriptor


def seal(descriptor: int) -> None:
    """No process can change the file from now on."""
    fcntl.fcntl(descriptor, _ADD_SEALS, _NO_SHRINKING | _NO_GROWING | _NO_WRITING)
