"""What a sender and its readers agree on.

A block is the arrays' bytes, the pickle, and a table of where those bytes lie.
"""

import contextlib
import errno
import resource
import struct
from collections.abc import Iterator

from oakum.core.errors import OakumError, OutOfMemory, TooLarge, Unavailable
from oakum.core.sizes import format_size
from oakum.service.protocol import Parcel

#: The most bytes in a parcel that is a pickle.
INLINE = 32 << 10
ALIGNMENT = 64
#: A stretch's start and size, and whether it came from a buffer that is not an array of a known kind.
STRETCH = struct.Struct("=QQ?")
#: Blocks and mappings that have not been used for so long go back to the system.
KEPT_SECONDS = 2.0


def size_of(parcel: Parcel) -> int:
    """The bytes that the packed value takes."""
    return len(parcel) if isinstance(parcel, bytes) else parcel.size


def too_many_files(what: str) -> Unavailable:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return Unavailable(f"{what} needs a descriptor, and all {limit} are in use. Raise `ulimit -n`.")


@contextlib.contextmanager
def naming_limits(what: str) -> Iterator[None]:
    """Turns an error of shared memory into one that names the limit which this process has met."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE):
            raise too_many_files(what) from error
        if error.errno != errno.EFBIG:
            raise
        limit = format_size(resource.getrlimit(resource.RLIMIT_FSIZE)[0])
        text = f"{what} needs more shared memory than the limit on a file's size, {limit}. Raise `ulimit -f`."
        raise TooLarge(text, device="cpu") from error
    except MemoryError as error:
        if (isinstance(error, OakumError) and error.device != "cpu") or isinstance(error, TooLarge):
            raise
        limits = {"-v": resource.RLIMIT_AS, "-d": resource.RLIMIT_DATA}
        met = [
            f"`ulimit {flag}` is {format_size(size)}"
            for flag, kind in limits.items()
            if (size := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY
        ]
        advice = " and ".join(met) or "See the host's free memory, and vm.max_map_count"
        raise OutOfMemory(f"{what} does not fit in this process's memory. {advice}.", device="cpu") from error
