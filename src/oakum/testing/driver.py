"""The driver through ctypes. It goes round Oakum's core, because real trouble comes from outside too."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator

from oakum import _native
from oakum.core.errors import ContextLost, NoDevice, OakumError, OutOfMemory, Unavailable

OUT_OF_MEMORY = 2


@functools.cache
def _library() -> ctypes.CDLL:
    """The driver itself. Oakum's front would count a hog as a library, and hold it to the limit."""
    first = ctypes.CDLL("libcuda.so.1")
    return ctypes.CDLL("liboakum-next.so") if hasattr(first, "oakum_front_claim_names") else first


def status(function: str, *arguments: object) -> int:
    """Calls ``function`` and returns its code. Integers go as 64 bits, which suits narrower ones too."""
    wide = [ctypes.c_uint64(value) if isinstance(value, int) else value for value in arguments]
    return int(getattr(_library(), function)(*wide))


def _error_name(code: int) -> str:
    name = ctypes.c_char_p()
    status("cuGetErrorName", code, ctypes.byref(name))
    return f"{(name.value or b'error').decode()} ({code})"


class Gpu:
    """Driver calls that raise Oakum's errors, naming one GPU."""

    def __init__(self, index: int) -> None:
        self.index = index

    def __str__(self) -> str:
        return f"cuda:{self.index}"

    def call(self, function: str, *arguments: object) -> None:
        if code := status(function, *arguments):
            raise self.error(function, code)

    def get(self, function: str, *arguments: object) -> int:
        """Calls a function whose first parameter receives its result."""
        result = ctypes.c_uint64()
        self.call(function, ctypes.byref(result), *arguments)
        return result.value

    def error(self, function: str, code: int) -> OakumError:
        what = f"{function} returned {_error_name(code)}"
        if code == OUT_OF_MEMORY:
            return OutOfMemory(f"{self} is out of memory: {what}.", device=self)
        if _native.context_fault(self.index):
            return ContextLost(
                f"The context of {self} has faulted: {what}. Start a new process.", device=self
            )
        return Unavailable(f"The driver refused a call on {self}: {what}.", device=self)

    def retain(self) -> int:
        self.call("cuInit", 0)
        return self.get("cuDevicePrimaryCtxRetain", self.index)

    @contextlib.contextmanager
    def retained(self) -> Iterator[int]:
        """Keeps the context alive for a block."""
        context = self.retain()
        try:
            yield context
        finally:
            status("cuDevicePrimaryCtxRelease_v2", self.index)

    @contextlib.contextmanager
    def entered(self, context: int) -> Iterator[None]:
        self.call("cuCtxPushCurrent_v2", context)
        try:
            yield
        finally:
            status("cuCtxPopCurrent_v2", None)


def current_gpu(helper: str) -> Gpu:
    from oakum.devices.device import usable  # The launcher loads this package, and needs no devices.

    device = usable(None)
    if device.type == "cpu":
        raise NoDevice(
            f"{helper}() needs a GPU, and the current device is the CPU. Choose a GPU, or simulate one with: "
            "python -m oakum.testing -- COMMAND",
            device=device,
        )
    return Gpu(device.index)
